"""The passes, in order. Each takes a valid module to a valid module that means the same."""

from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any, NamedTuple

from ...ir import InputError, Module, verify
from ..codegen.elements import EMITTERS
from ..fusion.log import FusionLog
from ..lower.collective import PER_OPERAND, lower_collectives
from ..lower.expanders import EXPANDERS
from ..options import Options, Topology
from ..schemes.base import HEROES
from .cleanup import eliminate_common_subexpressions, eliminate_dead_code
from .combine import combine_all_reduces
from .dynamic import RESIZING, pad_dynamic_shapes
from .expand import expand
from .fusion import fuse
from .inline import INLINED, inline
from .layouts import assign_layouts
from .ragged import poison_ragged_outputs, ragged_by_host, ragged_to_dense
from .simplify import simplify
from .split_reductions import split_reductions
from .trip_counts import count_trips


class PassContext(NamedTuple):
    source: Module
    """The module as it was given. Passes do not keep the layouts of instructions."""
    options: Options
    topology: Topology
    log: FusionLog


class Pass(NamedTuple):
    name: str
    run: Callable[[Module, PassContext], Module] | None
    """The pass itself, or None if the name stands for a part of `fusion`."""
    opcodes: Collection[str] = ()
    """If there are any, it runs only on a module that has one of them."""
    is_optional: bool = True
    """If a pass is not optional, disabling it makes some instructions unsupported."""


_RAGGED, _required = ["ragged-all-to-all"], partial(Pass, is_optional=False)
PASSES = (
    _required("inline", lambda m, _: inline(m)),
    Pass("layouts", lambda m, c: assign_layouts(m, c.source)),
    _required("pad-dynamic", lambda m, _: pad_dynamic_shapes(m)),
    Pass("dce", lambda m, _: eliminate_dead_code(m)),
    _required("poison-ragged", lambda m, c: poison_ragged_outputs(m, c.options), _RAGGED),
    _required("ragged-by-host", lambda m, c: ragged_by_host(m, c.options, c.topology), _RAGGED),
    _required("ragged-to-dense", lambda m, c: ragged_to_dense(m, c.options, c.topology), _RAGGED),
    Pass("combine-all-reduces", lambda m, _: combine_all_reduces(m), ["all-reduce"]),
    _required("collectives", lambda m, c: lower_collectives(m, c.options, c.topology)),
    _required("expand", lambda m, c: expand(m, c.options)),
    Pass("split-reductions", lambda m, c: split_reductions(m, c.options)),
    Pass("simplify", lambda m, _: simplify(m)),
    Pass("cse", lambda m, _: eliminate_common_subexpressions(m)),
    Pass("dce", lambda m, _: eliminate_dead_code(m)),
    Pass("trip-counts", lambda m, _: count_trips(m), ["while", "scan"]),
    Pass("fusion", lambda m, c: fuse(m, c.options, c.log)),
    Pass("priority-fusion", None),
    Pass("recompute-fusion", None),
    Pass("multi-output-fusion", None),
    Pass("sibling-fusion", None),
    Pass("horizontal-fusion", None),
)
OPTIONAL_PASSES = tuple({step.name: None for step in PASSES if step.is_optional})


def lowerings() -> dict[str, str]:
    """Say what becomes of each opcode."""
    thunks = """parameter tuple get-tuple-element after-all while conditional custom-call infeed
        outfeed replica-id partition-id rng-get-and-update-state""".split()
    transfers = "ragged-all-to-all send send-done recv recv-done".split()
    return {
        **dict.fromkeys(EXPANDERS, "expanded"),
        **dict.fromkeys(EMITTERS, "fused"),
        **dict.fromkeys(HEROES, "own emitter"),
        **dict.fromkeys(INLINED, "inlined"),
        **dict.fromkeys(RESIZING, "padded"),
        **dict.fromkeys(thunks, "thunk"),
        **dict.fromkeys([*PER_OPERAND, *transfers], "communication"),
    }


def _outline(module: Module) -> list[tuple[Any, ...]]:
    """Enough of a module to tell whether a pass changed it."""
    return [
        (op.name, op.opcode, op.attr("backend_config"), *(x.name for x in op.operands))
        for op in module.entry.walk()
    ]


def run_passes(
    module: Module,
    options: Options,
    topology: Topology,
    log: FusionLog | None = None,
    fuses: bool = True,
) -> Iterator[tuple[str, Module, bool]]:
    """Yield each pass that applies, the module after it, and whether it changed anything."""
    names = list({step.name: None for step in PASSES})
    for name in set(options.disable).difference(names):
        raise InputError(f"there is no pass named {name!r}; the passes are {', '.join(names)}")
    opcodes, outline = {op.opcode for op in module.entry.walk()}, _outline(module)
    context = PassContext(module, options, topology, log or FusionLog())
    for name, run, needed, _ in PASSES:
        if name == "fusion" and not fuses:
            return
        if name.endswith("fusion"):  # Even disabled, it makes each op a fusion, which is no change.
            module = run(module, context) if run else module
            changed = name in context.log.passes
        elif run and (not needed or opcodes.intersection(needed)) and name not in options.disable:
            before, module = module, run(module, context)
            changed = module is not before and outline != (outline := _outline(module))
        else:
            continue
        if run and options.verify_passes:
            verify(module)
        yield name, module, changed
