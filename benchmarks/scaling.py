"""Whether time and memory grow in proportion: `python benchmarks/scaling.py [KIND…]`.

Each kind of module is made at one size and at ten times that, and goes through each stage in a
process of its own. Times are CPU times; memory is the growth of that process's peak.
"""

import multiprocessing
import resource
import sys
import time

import numpy as np

from hlocheck import gpu, ir, ref

ADD = "add {\n  a = f32[] parameter(0)\n  b = f32[] parameter(1)\n  r = f32[] add(a, b)\n}\n"


def entry(lines, before=ADD):
    return f"HloModule m\n{before}ENTRY main {{\n" + "\n".join(lines) + "\n}"


def chain(length):
    steps = ["add(v{}, v0)", "negate(v{})", "multiply(v{}, v0)", "maximum(v{}, v0)"]
    lines = [f"v{n + 1} = f32[8] {steps[n % 4].format(n)}" for n in range(length - 1)]
    return entry(["v0 = f32[8] parameter(0)", *lines])


def layers(count):
    """Each is a call of a computation of its own, with weights of its own."""
    layer = """layer{} {{
      x = f32[8,16] parameter(0)
      w = f32[16,16] parameter(1)
      d = f32[8,16] dot(x, w), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}
      t = f32[8,16] tanh(d)
      z = f32[] constant(0)
      s = f32[8] reduce(t, z), dimensions={{1}}, to_apply=add
      b = f32[8,16] broadcast(s), dimensions={{0}}
      r = f32[8,16] subtract(t, b)
    }}\n"""
    lines = ["v0 = f32[8,16] parameter(0)"]
    for n in range(count):
        lines.append(f"w{n} = f32[16,16] parameter({n + 1})")
        lines.append(f"v{n + 1} = f32[8,16] call(v{n}, w{n}), to_apply=layer{n}")
    return entry(lines, ADD + "".join(map(layer.format, range(count))))


def wide_tuple(width):
    shape = f"({', '.join(['f32[8]'] * width)})"
    lines = [f"t = {shape} parameter(0)"]
    for n in range(width):
        lines += [f"g{n} = f32[8] get-tuple-element(t), index={n}", f"v{n} = f32[8] negate(g{n})"]
    return entry([*lines, f"r = {shape} tuple({', '.join(f'v{n}' for n in range(width))})"])


def constant(size):
    values = ", ".join(str(n / 8) for n in range(size))
    return entry([f"c = f32[{size}] constant({{{values}}})", f"r = f32[{size}] add(c, c)"])


def arrays(rows):
    return entry(
        [
            f"x = f32[{rows},1024] parameter(0)",
            f"e = f32[{rows},1024] exponential(x)",
            f"s = f32[{rows}] reduce(e, f32[] constant(0)), dimensions={{1}}, to_apply=add",
            f"b = f32[{rows},1024] broadcast(s), dimensions={{0}}",
            f"r = f32[{rows},1024] divide(e, b)",
        ]
    )


def loop(trips):
    """Stacks one row on each trip."""
    state = f"(s32[], f32[{trips},256])"
    start = f"p = {state} parameter(0)\ni = s32[] get-tuple-element(p), index=0"
    before = f"""body {{\n{start}
      rows = f32[{trips},256] get-tuple-element(p), index=1
      row = f32[1,256] broadcast(f32[] convert(i)), dimensions={{}}
      more = f32[{trips},256] dynamic-update-slice(rows, row, i, s32[] constant(0))
      r = {state} tuple(s32[] add(i, s32[] constant(1)), more)
    }}
    condition {{\n{start}
      r = pred[] compare(i, s32[] constant({trips})), direction=LT
    }}\n"""
    call = f"r = {state} while(p), condition=condition, body=body"
    return entry([f"p = {state} parameter(0)", call], before)


KINDS = {
    "loop": (loop, 5000),
    "chain": (chain, 10_000),
    "layers": (layers, 300),
    "wide_tuple": (wide_tuple, 500),
    "constant": (constant, 200_000),
    "arrays": (arrays, 2048),
}


def ones(shape):
    return shape.nest(np.ones(leaf.dims, leaf.type.dtype) for leaf in shape.leaves())


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(kind, size):
    """For each stage, its seconds and the megabytes that all stages so far have needed."""
    gpu.compile(ir.parse(chain(3)), cache=False)
    text, start, figures = KINDS[kind][0](size), peak_megabytes(), {}

    def stage(name, work):
        started = time.process_time()
        result = work()
        figures[name] = time.process_time() - started, peak_megabytes() - start
        return result

    module = stage("parse", lambda: ir.parse(text))
    stage("verify", lambda: ir.verify(module))
    stage("interpret", lambda: ref.run(module, *(ones(p.shape) for p in module.entry.parameters)))
    stage("compile", lambda: gpu.compile(module, cache=False))
    return figures


if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for kind in sys.argv[1:] or KINDS:
            size = KINDS[kind][1]
            small, large = (pool.apply(measure, (kind, n)) for n in (size, 10 * size))
            for name, (seconds, megabytes) in large.items():
                before = small[name]
                print(
                    f"{kind:10} {size:,} to {10 * size:,} {name:9} "
                    f"{before[0]:6.2f} s to {seconds:6.2f} s ({seconds / before[0]:4.1f}×)"
                    f" {before[1]:5.0f} MB to {megabytes:5.0f} MB",
                    flush=True,
                )
