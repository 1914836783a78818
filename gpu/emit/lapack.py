"""The factorisations that JAX asks of LAPACK, and XLA's own, with a block for each matrix."""

import math
from collections.abc import Callable, Sequence

from ...ir import Instruction, Shape
from ...ir.registry import registrar
from ...ir.types import S32
from ..analysis.indexing import INT_MAX
from ..codegen.elements import unsupported
from ..codegen.kernel import Kernel, block_size
from ..codegen.scalars import ctype
from ..lower.lapack import is_set, letter, routine_of
from ..targets import WARP
from .steps import Step

_INFO = Shape(S32)


class _Call:
    """The shapes here are those of one problem of the batch."""

    def __init__(self, op: Instruction) -> None:
        if not op.operands or op.operands[0].shape.rank < 2:
            raise unsupported(op, "its first operand must be a matrix, or a batch of them")
        first = op.operands[0].shape
        if first.type.name not in ("f32", "f64", "c64", "c128"):
            raise unsupported(op, f"there is no kernel for {first.type}")
        *self.batch, self.rows, self.columns = first.dims
        self.op, self.element, self.rank = op, first.type, min(self.rows, self.columns)
        self.matrix = self.array(self.rows, self.columns)
        self.square = self.array(self.rows, self.rows)

    def array(self, *dims: int) -> Shape:
        return Shape(self.element, dims)

    def reals(self, count: int) -> Shape:
        return Shape(self.element.component, (count,))

    def batched(self, shapes: Sequence[Shape]) -> list[Shape]:
        return [shape.with_dims([*self.batch, *shape.dims]) for shape in shapes]

    def taus(self) -> Shape:
        """The second operand, which has a factor for each reflector."""
        given = [size for x in self.op.operands[1:2] for size in x.shape.dims[-1:]]
        return self.array(min([*given, self.rank]))

    def launch(
        self,
        function: str,
        operands: Sequence[Shape],
        results: Sequence[Shape],
        scratch: Sequence[Shape] = (),
        flags: Sequence[bool] = (),
    ) -> list[Step]:
        """Launch a function from `cuda/`, which takes all of these arguments in this order."""
        op, shapes = self.op, [*operands, *results, *scratch]
        batched = self.batched(shapes)
        inputs, count = len(operands), len(operands) + len(results)
        expected = batched[:inputs], batched[inputs:count]
        if ([x.shape for x in op.operands], op.shape.leaves()) != expected:
            takes, gives = (Shape.tuple_of(part) for part in expected)
            raise unsupported(op, f"it must take {takes} and give {gives}")
        if max(shape.size for shape in shapes) > INT_MAX // 2:
            raise unsupported(op, "its matrices are too large")
        sides = [(*shape.dims, 1, 1)[:2] for shape in shapes]
        arguments = [f"linalg::matrix(b{n}, {m}, {k})" for n, (m, k) in enumerate(sides)]
        arguments += [str(flag).lower() for flag in flags]
        buffers = [(n, "const " * (n < inputs) + ctype(s.type)) for n, s in enumerate(shapes)]
        # A warp for each two columns, as far as that leaves a thread enough registers.
        most = 512 if self.element.is_complex else 1024
        threads = block_size(WARP // 2 * max(1, *(n for pair in sides for n in pair)), most)
        body, blocks = f"  linalg::{function}({', '.join(arguments)});", math.prod(self.batch)
        kernel = Kernel(function, body, tuple(buffers), blocks, threads)
        return [Step(kernel, scratch=tuple(batched[count:]))] * bool(blocks)


_ROUTINES: dict[str, Callable[[_Call], list[Step]]] = {}
_routine = registrar(_ROUTINES)


def _integers(count: int) -> Shape:
    return Shape(S32, (count,))


@_routine("potrf")
def _cholesky(c: _Call) -> list[Step]:
    is_lower = letter(c.op, "uplo", "LU") == "L"
    return c.launch("cholesky", [c.square], [c.square, _INFO], flags=[is_lower])


@_routine("getrf")
def _lu(c: _Call) -> list[Step]:
    return c.launch("lu", [c.matrix], [c.matrix, _integers(c.rank), _INFO])


@_routine("LuDecomposition")
def _lu_with_permutation(c: _Call) -> list[Step]:
    results = c.matrix, _integers(c.rank), _integers(c.rows)
    return c.launch("lu_with_permutation", [c.matrix], results, [_INFO])


@_routine("geqrf Qr")
def _qr(c: _Call) -> list[Step]:
    return c.launch("qr", [c.matrix], [c.matrix, c.array(c.rank)])


@_routine("geqp3")
def _pivoted_qr(c: _Call) -> list[Step]:
    both = c.matrix, _integers(c.columns)
    return c.launch("pivoted_qr", both, [*both, c.array(c.rank)], [c.reals(c.columns)])


@_routine("orgqr ungqr ProductOfElementaryHouseholderReflectors")
def _form_q(c: _Call) -> list[Step]:
    return c.launch("form_q", [c.matrix, c.taus()], [c.matrix])


@_routine("ormqr unmqr")
def _multiply_by_q(c: _Call) -> list[Step]:
    flags = is_left, _ = is_set(c.op, "left"), is_set(c.op, "transpose")
    rows, columns = (0, 0, *c.op.shape.dims)[-2:]
    other = c.array(c.rows, columns) if is_left else c.array(rows, c.rows)
    return c.launch("multiply_by_q", [c.matrix, c.taus(), other], [other], flags=flags)


@_routine("syevd heevd Eigh")
def _eigh(c: _Call) -> list[Step]:
    even, results = c.rows + c.rows % 2, [c.square, c.reals(c.rows)]
    scratch = [c.array(even, even), c.array(even, c.rows), c.array(even // 2), _integers(c.rows)]
    if routine_of(c.op) == "Eigh":  # Its configuration is `lower,sort,iterations,tolerance`.
        is_lower = not str(c.op.attr("backend_config")).strip('"').startswith("0")
        return c.launch("eigh", [c.square], results, [_INFO, *scratch], [is_lower])
    is_lower = letter(c.op, "uplo", "LU") == "L"
    return c.launch("eigh", [c.square], [*results, _INFO], scratch, [is_lower])


@_routine("gesdd gesvd")
def _svd(c: _Call) -> list[Step]:
    mode, rank, even = letter(c.op, "mode", "ASN"), c.rank, c.rank + c.rank % 2
    vectors = [c.square, c.array(c.columns, c.columns)]
    if mode == "S" or (mode == "N" and c.op.shape.leaves()[2:4] != c.batched(vectors)):
        vectors = [c.array(c.rows, rank), c.array(rank, c.columns)]
    scratch = c.array(even, max(c.rows, c.columns)), c.array(even, rank), c.array(rank)
    results = c.matrix, c.reals(rank), *vectors, _INFO
    sorting = c.reals(rank), _integers(rank)
    return c.launch("svd", [c.matrix], results, [*scratch, *sorting], [mode != "N"])


def is_factorization(op: Instruction) -> bool:
    return routine_of(op) in _ROUTINES


def emit_factorization(op: Instruction) -> list[Step]:
    return _ROUTINES[routine_of(op)](_Call(op))
