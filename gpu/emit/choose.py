"""Picks the emitter for a fusion or a custom call."""

from collections.abc import Callable

from ...ir import Computation, Instruction
from ..analysis.predicates import scan_axis
from ..analysis.tiling import FusionRegion
from ..codegen.elements import Elements, unsupported
from ..codegen.kernel import Kernel
from ..options import Options
from ..schemes import best_schemes, has_own_emitter
from ..schemes.attention import AttentionScheme
from ..schemes.base import SHORT, Scheme
from ..schemes.loop import LoopScheme
from ..schemes.matmul import MatmulScheme
from ..schemes.rows import RowScheme
from ..schemes.transpose import TransposeScheme
from ..schemes.warpgroups import WarpgroupScheme
from .attention import emit_attention
from .horizontal import side_by_side
from .lapack import emit_factorization, is_factorization
from .loop import emit_loop, emit_update_slice
from .matmul import emit_matmul
from .rows import emit_rows
from .scan import emit_block_scan, emit_serial_scan
from .scatter import emit_scatter
from .sort import emit_sort
from .sparse import CSR_PRODUCT, emit_csr_product
from .special import SPECIAL_FUNCTIONS, emit_special_function
from .steps import Step
from .transpose import emit_transpose
from .triangular import emit_cholesky, emit_triangular_solve
from .warpgroups import emit_warpgroup_matmul

Chooser = Callable[[Computation, list[Scheme]], Scheme]
"""Picks one of a fusion's schemes, which come fastest first by the cost model."""

_MANY_ROWS = 4096


def _emit_scan(fusion: Computation, hero: Instruction, options: Options) -> list[Step]:
    shape, axis = hero.operands[0].shape, scan_axis(hero) or 0
    is_side_by_side = axis < shape.rank - 1 and shape.size // shape.dims[axis] >= _MANY_ROWS
    choice = options.scan or ("serial" if is_side_by_side or shape.dims[axis] <= SHORT else "block")
    return (emit_serial_scan if choice == "serial" else emit_block_scan)(fusion, hero, options)


_OWN_EMITTERS = {
    "dynamic-update-slice": emit_update_slice,
    "scatter": emit_scatter,
    "sort": emit_sort,
    "cholesky": emit_cholesky,
    "triangular-solve": emit_triangular_solve,
    "reduce-window": _emit_scan,
}


def emit_scheme(fusion: Computation, scheme: Scheme, options: Options) -> Kernel:
    e, has_async_copies = Elements.of_fusion(fusion), bool(options.machine.tensor_rate)
    if isinstance(scheme, RowScheme):
        return emit_rows(e, scheme)
    if isinstance(scheme, TransposeScheme):
        return emit_transpose(e, scheme)
    if isinstance(scheme, WarpgroupScheme):
        return emit_warpgroup_matmul(e, scheme)
    if isinstance(scheme, MatmulScheme):
        return emit_matmul(e, scheme, has_async_copies)
    if isinstance(scheme, AttentionScheme):
        return emit_attention(e, scheme, has_async_copies)
    assert isinstance(scheme, LoopScheme)
    return emit_loop(e, scheme)


def _emit_horizontal(fusion: Computation, parts: list[Instruction], options: Options) -> Step:
    kernels, schemes, first = [], [], len(fusion.parameters)
    for part in parts:
        schemes.append(best_schemes(FusionRegion.of_fusion(part.attr("calls")), options)[0])
        count = len(part.shape.leaves())
        numbers = [*(x.attr("number") for x in part.operands), *range(first, first + count)]
        kernels.append((emit_scheme(part.attr("calls"), schemes[-1], options), numbers))
        first += count
    return Step(side_by_side(kernels), schemes=tuple(schemes))


def emit_fusion(fusion: Computation, options: Options, choose: Chooser | None = None) -> list[Step]:
    region = FusionRegion.of_fusion(fusion)
    if parts := region.having("fusion"):
        return [_emit_horizontal(fusion, parts, options)]
    if hero := next((op for op in region.members if has_own_emitter(op, options)), None):
        return _OWN_EMITTERS[hero.opcode](fusion, hero, options)
    schemes = best_schemes(region, options)
    scheme = choose(fusion, schemes) if choose else schemes[0]
    return [Step(emit_scheme(fusion, scheme, options), schemes=(scheme,))]


def emit_custom_call(op: Instruction) -> list[Step]:
    """Emit a custom call for which the compiler has kernels of its own."""
    target = op.attr("custom_call_target")
    if target == CSR_PRODUCT:
        return emit_csr_product(op)
    if target in SPECIAL_FUNCTIONS:
        return emit_special_function(op)
    if is_factorization(op):
        return emit_factorization(op)
    raise unsupported(op, f"no kernel is registered for {target!r}")
