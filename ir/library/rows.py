"""Library calls that work along rows: cuDNN's layer norm, CUB's sort and scan, and top-k."""

import math

from ..builder import Builder
from ..module import Instruction
from ..shapes import Shape
from .table import UndefinedError, config_of, defines, float_results
from .terms import Term


@defines("__cudnn$norm")
def _layer_norm(op: Instruction, *operands: Term) -> list[Term]:
    """Normalise every dimension but the first. Training also gives the mean and 1 / deviation."""
    config, (x, scale, *rest) = (
        config_of(op, "cudnn_norm_backend_config"),
        map(Term.widened, operands),
    )

    def mean(y: Term) -> Term:
        return y.reduced("add", range(1, len(x.dims))) / math.prod(x.dims[1:])

    if len(rest) == 1:
        centre = mean(x)
        factor = (mean((x - centre) * (x - centre)) + config.get("epsilon", 0)).apply("rsqrt")
        return [(x - centre) * factor * scale + rest[0], centre, factor][: float_results(op)]
    gradient, centre, factor = rest
    normed, scaled = (x - centre) * factor, gradient * scale
    return [
        (scaled - mean(scaled) - normed * mean(scaled * normed)) * factor,
        (gradient * normed).reduced("add", [0]),
        gradient.reduced("add", [0]),
    ]


@defines(
    """__cub$DeviceRadixSort __cub$DeviceRadixSortUnassignedScratchSize xla.gpu.ext.cub_sort_keys
    xla.gpu.ext.cub_sort_pairs xla.gpu.ext.cub_sort_unassigned_scratch_size"""
)
def _radix_sort(op: Instruction, keys: Term, *values: Term) -> list[Term]:
    """Sort stably by the keys' bits, except that the two zeros are equal."""
    b = Builder("before")
    x, y, *_ = [Term(b, b.parameter(Shape(v.type))) for v in (keys, *values) for _ in range(2)]
    order = {"type": "TOTALORDER"} if keys.type.is_float else {}
    x, y = (key.where(key.test("NE", 0), 0) for key in (x, y))
    x.apply("compare", y, direction="GT" if config_of(op).get("descending") else "LT", **order)
    axis = keys.op.shape.major_to_minor[-1]
    done = keys.apply("sort", *values, dimensions=[axis], is_stable=True, to_apply=b.build())
    return [Term(keys.b, leaf) for leaf in keys.b.leaves(done.op)]


@defines("xla.gpu.ext.cub_scan xla.gpu.ext.cub_scan_unassigned_scratch_size")
def _scan(op: Instruction, x: Term) -> list[Term]:
    config, order = config_of(op), x.op.shape.major_to_minor
    if config["kind"] not in (1, "SUM"):
        raise UndefinedError(f"the kind {config['kind']}")
    stored, turned = x.widened().transpose(order), [1] * bool(config.get("is_reverse"))
    rows = stored.reshape(int(config[f"{name}_length"]) for name in ("column", "row", "vector"))
    sums = (
        rows.apply("reverse", dimensions=turned).running_sum(1).apply("reverse", dimensions=turned)
    )
    return [sums.reshape(stored.dims).transpose(map(order.index, range(len(order))))]


@defines("__gpu$TopK")
def _top_k(op: Instruction, x: Term) -> list[Term]:
    found = x.apply("topk", k=op.shape.elements[0].dims[-1])
    return [Term(x.b, leaf) for leaf in x.b.leaves(found.op)]
