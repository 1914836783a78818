"""The passes, in order. Each takes a valid module to a valid module that means the same."""

from collections.abc import Callable, Iterator

from ...ir import InputError, Module, verify
from ...ir.devices import depends_on_devices
from ..codegen.elements import EMITTERS
from ..fusion.log import FusionLog
from ..lower.collective import PER_OPERAND, lower_collectives
from ..lower.expanders import EXPANDERS
from ..options import Options, Topology
from ..schemes.base import HEROES
from .cleanup import eliminate_common_subexpressions, eliminate_dead_code
from .combine import combine_all_reduces
from .dynamic import RESIZING, is_dynamic, pad_dynamic_shapes
from .expand import expand
from .fusion import fuse
from .inline import INLINED, inline
from .layouts import assign_layouts
from .ragged import poison_ragged_outputs, ragged_to_dense, split_ragged_by_host
from .simplify import simplify
from .split_reductions import split_reductions
from .trip_counts import count_trips

OPTIONAL_PASSES = (
    "layouts",
    "combine-all-reduces",
    "simplify",
    "cse",
    "dce",
    "split-reductions",
    "trip-counts",
    "fusion",
    "priority-fusion",
    "multi-output-fusion",
    "sibling-fusion",
    "horizontal-fusion",
)
"""Without the others, some instructions become unsupported."""
PASSES = (
    "inline",
    "pad-dynamic",
    "poison-ragged",
    "ragged-by-host",
    "ragged-to-dense",
    "collectives",
    "expand",
    *OPTIONAL_PASSES,
)


def lowerings() -> dict[str, str]:
    """What becomes of each opcode."""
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


def run_passes(
    module: Module, options: Options, topology: Topology, log: FusionLog | None = None
) -> Iterator[tuple[str, Module]]:
    """The module after each pass that has work to do."""
    for name in set(options.disable) - set(PASSES):
        raise InputError(f"there is no pass named {name!r}; the passes are {', '.join(PASSES)}")
    opcodes = {op.opcode for op in module.entry.walk()}
    layouts = module.entry_shapes  # Passes do not keep the layouts of instructions.
    is_ragged, host_size = "ragged-all-to-all" in opcodes, options.host_size or 0
    pipeline: list[tuple[str, object, Callable[[Module], Module]]] = [
        ("inline", True, inline),
        ("layouts", not is_dynamic(module), lambda m: assign_layouts(m, *layouts)),
        ("pad-dynamic", True, pad_dynamic_shapes),
        ("dce", True, eliminate_dead_code),
        ("poison-ragged", is_ragged and options.poison_ragged_output, poison_ragged_outputs),
        (
            "ragged-by-host",
            is_ragged and host_size,
            lambda m: split_ragged_by_host(m, topology, host_size),
        ),
        (
            "ragged-to-dense",
            is_ragged and options.ragged == "dense",
            lambda m: ragged_to_dense(m, topology),
        ),
        ("combine-all-reduces", "all-reduce" in opcodes, combine_all_reduces),
        (
            "collectives",
            depends_on_devices(module),
            lambda m: lower_collectives(m, options, topology),
        ),
        ("expand", True, lambda m: expand(m, options)),
        ("split-reductions", True, lambda m: split_reductions(m, options)),
        ("simplify", True, simplify),
        ("cse", True, eliminate_common_subexpressions),
        ("dce", True, eliminate_dead_code),
        ("trip-counts", not opcodes.isdisjoint(["while", "scan"]), count_trips),
    ]
    enabled = [
        (name, run) for name, applies, run in pipeline if applies and name not in options.disable
    ]
    for name, run in [*enabled, ("fusion", lambda m: fuse(m, options, log or FusionLog()))]:
        module = run(module)
        if options.verify_passes:
            verify(module)
        yield name, module
