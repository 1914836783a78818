"""Small models at any size, as HLO text."""

from support import hlo


def _row_total(name, x, dims, axis, reducer):
    """A reduction along one axis, broadcast back."""
    kept = ",".join(str(n) for n in range(len(dims)) if n != axis)
    init = {"add": 0, "maximum": "-inf"}[reducer]
    return f"""{name}_row = reduce({x}, f32[] constant({init})), dimensions={{{axis}}}, to_apply={{{reducer} f32}}
        {name} = f32{list(dims)} broadcast({name}_row), dimensions={{{kept}}}"""


def _softmax(x, dims, axis):
    return f"""{_row_total("top", x, dims, axis, "maximum")}
        e = exponential(subtract({x}, top))
        {_row_total("total", "e", dims, axis, "add")}
        p = divide(e, total)"""


def softmax(*dims, axis=1):
    return hlo(f"x = f32{list(dims)} parameter(0)\n{_softmax('x', dims, axis)}")


def softmax_backward(*dims):
    return hlo(f"""p = f32{list(dims)} parameter(0)\ndy = f32{list(dims)} parameter(1)
        {_row_total("inner", "multiply(p, dy)", dims, 1, "add")}
        r = multiply(p, subtract(dy, inner))""")


def norm_with_residual(*dims):
    """Gives the sum too, and each row's total."""
    return hlo(f"""x = bf16{list(dims)} parameter(0)\ny = bf16{list(dims)} parameter(1)
        s = add(x, y)\nwide = f32{list(dims)} convert(s)
        {_row_total("squares", "multiply(wide, wide)", dims, 1, "add")}
        n = bf16{list(dims)} convert(multiply(wide, rsqrt(squares)))
        r = tuple(n, s, squares_row)""")


def transpose(element, dims, order):
    return hlo(f"""x = {element}{list(dims)} parameter(0)
        r = transpose(add(x, x)), dimensions={{{",".join(map(str, order))}}}""")


def matmul(element, m, n, k, sides=(1, 0), result="f32", rest=""):
    """`sides` are the contracting dimensions."""
    a, b = ([outer, k] if side else [k, outer] for outer, side in zip((m, n), sides, strict=True))
    return hlo(f"""a = {element}{a} parameter(0)\nb = {element}{b} parameter(1)
        d = {result}[{m},{n}] dot(a, b), lhs_contracting_dims={{{sides[0]}}}, rhs_contracting_dims={{{sides[1]}}}{rest}""")


def attention(
    element, queries, keys, head, divides_last=False, results="o", mask="copy(causal)", fill="-inf"
):
    dims = (2, queries, keys)
    weights = "e" if divides_last else "p"
    return hlo(f"""q = {element}[2,{queries},{head}] parameter(0)
        k = {element}[2,{keys},{head}] parameter(1)\nv = {element}[2,{keys},{head}] parameter(2)
        s = f32{list(dims)} dot(q, k), lhs_batch_dims={{0}}, rhs_batch_dims={{0}}, lhs_contracting_dims={{2}}, rhs_contracting_dims={{2}}
        i = s32{list(dims)} iota(), iota_dimension=1\nj = s32{list(dims)} iota(), iota_dimension=2
        n = s32{list(dims)} broadcast(s32[] constant(20)), dimensions={{}}
        causal = compare(i, j), direction=GE\nnear = compare(i, add(j, n)), direction=LT
        seen = {mask}
        none = f32{list(dims)} broadcast(f32[] constant({fill})), dimensions={{}}
        masked = select(seen, s, none)
        {_softmax("masked", dims, 2)}
        w = {element}{list(dims)} convert({weights})
        mixed = f32[2,{queries},{head}] dot(w, v), lhs_batch_dims={{0}}, rhs_batch_dims={{0}}, lhs_contracting_dims={{2}}, rhs_contracting_dims={{1}}
        totals = f32[2,{queries},{head}] broadcast(total_row), dimensions={{0,1}}
        o = {"divide(mixed, totals)" if divides_last else "negate(mixed)"}
        r = tuple({results})""")


def attention_backward(element, queries, keys, head, results="o, dq, dk, dv"):
    """Causal attention and its three gradients."""
    dims, batch = (2, queries, keys), "lhs_batch_dims={0}, rhs_batch_dims={0}"

    def dot(result, a, b, sides):
        return f"{result} dot({a}, {b}), {batch}, lhs_contracting_dims={{{sides[0]}}}, rhs_contracting_dims={{{sides[1]}}}"

    by_query, by_key, scores = (f"[2,{queries},{head}]", f"[2,{keys},{head}]", f"f32{list(dims)}")
    return hlo(f"""q = {element}{by_query} parameter(0)\nk = {element}{by_key} parameter(1)
        v = {element}{by_key} parameter(2)\ndo = {element}{by_query} parameter(3)
        s = {dot(scores, "q", "k", (2, 2))}
        i = s32{list(dims)} iota(), iota_dimension=1\nj = s32{list(dims)} iota(), iota_dimension=2
        seen = compare(i, j), direction=GE
        none = {scores} broadcast(f32[] constant(-inf)), dimensions={{}}
        zero = {scores} broadcast(f32[] constant(0)), dimensions={{}}
        masked = select(seen, s, none)
        {_softmax("masked", dims, 2)}
        w = {element}{list(dims)} convert(p)
        o = {dot("f32" + by_query, "w", "v", (2, 1))}
        dp = {dot(scores, "do", "v", (2, 2))}
        {_row_total("inner", "multiply(p, dp)", dims, 2, "add")}
        ds = {element}{list(dims)} convert(select(seen, multiply(p, subtract(dp, inner)), zero))
        dk = {dot("f32" + by_key, "ds", "q", (1, 1))}
        dq = {dot("f32" + by_query, "ds", "k", (2, 1))}
        dv = {dot("f32" + by_key, "w", "do", (1, 1))}
        r = tuple({results})""")
