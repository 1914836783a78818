"""Sets several modules side by side in one, so that they share a compiler's fixed cost."""

from collections.abc import Sequence
from typing import Any

from ...ir import Builder, Module, Shape
from ..backends import Backend
from ..transform.runs import DeviceArgs, Run

_MOST_BYTES = 4 << 20


class Answered:
    """Stands for a backend that has already run one module. Any other goes to that backend."""

    def __init__(self, backend: Backend, module: Module, results: list[Any]) -> None:
        self.name, self.profile, self.device = backend.name, backend.profile, backend.device
        self._backend, self._module, self._results = backend, module, results

    def run(self, module: Module, device_args: DeviceArgs) -> list[Any]:
        return self._results if module is self._module else self._backend.run(module, device_args)

    def require_available(self) -> None:
        return None


def can_be_packed(run: Run) -> bool:
    """Modules with channels or partitions would clash in a pack, and large ones gain little."""
    ops = list(run.module.entry.walk())
    return (
        len(run.device_args) == 1
        and run.module.num_partitions == 1
        and not any("channel_id" in op.attributes for op in ops)
        and sum(op.shape.nbytes for op in ops) <= _MOST_BYTES
    )


def side_by_side(modules: Sequence[Module]) -> Module:
    """Returns a module that takes all their arguments, and gives a tuple of their results."""
    b, roots, aliases, first = Builder("pack"), [], [], 0
    for n, module in enumerate(modules):
        parameters = [b.parameter(p.shape) for p in module.entry.parameters]
        roots.append(b.inline(module.entry, parameters))
        aliases += [
            alias._replace(output=(n, *alias.output), parameter=first + alias.parameter)
            for alias in module.attributes.get("input_output_alias", ())
        ]
        first += len(parameters)
    header: dict[str, Any] = {"input_output_alias": tuple(aliases)} if aliases else {}
    if any("entry_computation_layout" in module.attributes for module in modules):
        taken, given = zip(*(module.entry_shapes for module in modules), strict=True)
        header["entry_computation_layout"] = (sum(taken, ()), Shape.tuple_of(given))
    return b.module(b.op("tuple", *roots), **header)
