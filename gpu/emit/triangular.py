"""Cholesky factorisation and triangular solves, in f32, f64 or their complex types."""

import math

from ...ir import Computation, Instruction
from ..analysis.indexing import Index, Indices, delinearize, linearize
from ..codegen.elements import Elements
from ..codegen.kernel import block_size
from ..codegen.scalars import converted, ctype, literal
from ..lower.elementwise import arithmetic
from ..options import Options
from .steps import Step


def _conjugate(e: Elements, op: Instruction, x: str) -> str:
    return e.let(op.shape.type, f"complex_conjugate({x})") if op.shape.type.is_complex else x


def _subtract_product(e: Elements, op: Instruction, variable: str, a: str, b: str) -> None:
    product = arithmetic(e, "multiply", op.shape.type, a, b)
    e.code.assign(
        [variable], [arithmetic(e, "subtract", op.shape.type, *e.current([variable]), product)]
    )


def emit_cholesky(fusion: Computation, hero: Instruction, _: Options) -> list[Step]:
    """A block per matrix, a column at a time. A matrix that is not positive definite gives NaN."""
    e, dims, element = Elements.of_fusion(fusion), hero.shape.dims, hero.shape.type
    code, kernel, order, blocks = e.code, e.kernel, dims[-1], math.prod(dims[:-2])
    threads = block_size(order)
    batch = delinearize(code.index("blockIdx.x", 0, blocks - 1), dims[:-2])
    thread = kernel.thread_in_block(threads)

    def index(row: Index, column: Index) -> Indices:
        # The upper factor of a matrix is the transpose of the lower factor of its transpose.
        return (*batch, row, column) if hero.attr("lower") else (*batch, column, row)

    def factor(row: Index, column: Index) -> str:
        return kernel.read_output(0, linearize(index(row, column), dims))

    def remainder(row: Index, column: Index) -> str:
        rest = code.variable(ctype(element), e.at(hero.operands[0], index(row, column)))
        with code.loop(order) as k:
            code.line(f"if ({k} >= {column}) break;")
            _subtract_product(e, hero, rest, factor(row, k), _conjugate(e, hero, factor(column, k)))
        return code.read(ctype(element), rest)

    failed = code.variable("bool", "false")
    with code.loop(order) as column:
        pivot = e.let(
            element.component, converted(element, element.component, remainder(column, column))
        )
        code.line(f"{failed} |= !({pivot} > 0);")
        root = e.let(element, converted(element.component, element, f"sqrt({pivot})"))
        with code.loop(order, thread, threads) as row:
            value = code.variable(
                ctype(element), f"{row} == {column} ? {root} : {literal(element, 0)}"
            )
            with code.when(f"{row} > {column}"):
                code.assign(
                    [value], [arithmetic(e, "divide", element, remainder(row, column), root)]
                )
            kernel.store(0, linearize(index(row, column), dims), value)
        code.line("__syncthreads();")
    nan = literal(element, complex(math.nan, math.nan) if element.is_complex else math.nan)
    with code.when(failed), code.loop(order, thread, threads) as row, code.loop(order) as column:
        kernel.store(0, linearize(index(row, column), dims), nan)
    return [Step(kernel.finish("cholesky", blocks, threads))]


def emit_triangular_solve(fusion: Computation, hero: Instruction, _: Options) -> list[Step]:
    """A thread substitutes its way along one right-hand side."""
    e, dims, element = Elements.of_fusion(fusion), hero.shape.dims, hero.shape.type
    code, kernel, (a, b), left = e.code, e.kernel, hero.operands, hero.attr("left_side")
    order, sides = a.shape.dims[-1], dims[-1] if left else dims[-2]
    items = hero.shape.size // order
    blocks, item = kernel.each(items, block_size(items))
    *batch, side = delinearize(item, (*dims[:-2], sides))
    flipped = (hero.attr("transpose_a") == "NO_TRANSPOSE") != left
    forwards = hero.attr("lower") != flipped

    def unknown(step: Index) -> Index:
        return step if forwards else step * -1 + (order - 1)

    def index(step: Index) -> Indices:
        return (*batch, unknown(step), side) if left else (*batch, side, unknown(step))

    def coefficient(equation: Index, term: Index) -> str:
        pair = unknown(equation), unknown(term)
        value = e.at(a, (*batch, *(pair[::-1] if flipped else pair)))
        return _conjugate(e, hero, value) if hero.attr("transpose_a") == "ADJOINT" else value

    with code.loop(order) as step:
        rest = code.variable(ctype(element), e.at(b, index(step)))
        with code.loop(order) as known:
            code.line(f"if ({known} >= {step}) break;")
            solved = kernel.read_output(0, linearize(index(known), dims))
            _subtract_product(e, hero, rest, coefficient(step, known), solved)
        value = code.read(ctype(element), rest)
        if not hero.attr("unit_diagonal"):
            value = arithmetic(e, "divide", element, value, coefficient(step, step))
        kernel.store(0, linearize(index(step), dims), value)
    return [Step(kernel.finish("triangular_solve", blocks, block_size(items)))]
