"""JAX's product of a matrix in compressed sparse rows and a dense matrix or vector."""

from ...ir import Instruction
from ..analysis.indexing import delinearize
from ..codegen.elements import unsupported
from ..codegen.kernel import KernelBuilder, block_size
from ..codegen.scalars import ctype
from ..lower.contraction import multiply_add
from .steps import Step

CSR_PRODUCT = "cpu_csr_sparse_dense_ffi"


def _fits(op: Instruction) -> bool:
    if len(op.operands) != 4 or op.shape.rank not in (1, 2) or op.shape.type.bits < 32:
        return False
    (values, starts, indices, dense), (rows, *columns) = (
        (x.shape for x in op.operands),
        op.shape.dims,
    )
    return (
        (starts.dims, indices.dims, values.rank) == ((rows + 1,), values.dims, 1)
        and (dense.rank, dense.dims[1:]) == (op.shape.rank, tuple(columns))
        and values.type is dense.type is op.shape.type
        and starts.type.is_integer
        and indices.type.is_integer
    )


def emit_csr_product(op: Instruction) -> list[Step]:
    """A thread for each element. An entry whose column is out of range is padding."""
    if not _fits(op):
        raise unsupported(op, "it must take values, row starts, columns and a dense array")
    kernel = KernelBuilder([x.shape for x in op.operands], [op.shape])
    code, element, size = kernel.code, op.shape.type, op.shape.size
    if not size:
        return []
    entries, depth = kernel.inputs[0].size, kernel.inputs[3].dims[0]
    width, threads = size // op.shape.dims[0], block_size(size)
    blocks, item = kernel.each(size, threads)
    row, column = delinearize(item, (op.shape.dims[0], width))
    first, last = (
        code.index(f"min(max(s64({kernel.load(1, row + n)}), 0LL), {entries}LL)", 0, entries)
        for n in range(2)
    )
    total = code.variable(ctype(element))
    if entries and depth:
        with code.loop(entries, first) as entry:
            code.line(f"if ({entry} >= {last}) break;")
            inner = code.let("s64", kernel.load(2, entry))
            with code.when(f"{inner} >= 0 && {inner} < {depth}"):
                other = kernel.load(3, code.index(inner, 0, depth - 1) * width + column)
                code.assign([total], [multiply_add(element, kernel.load(0, entry), other, total)])
    kernel.store(0, item, total)
    return [Step(kernel.finish("csr_product", blocks, threads))]
