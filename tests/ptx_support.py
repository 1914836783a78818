"""Runs a few lines of PTX on the simulator."""

import numpy as np
import pytest

from hlocheck.gpu import sim

KERNEL = """{header}
.extern .shared .align 16 .b8 smem[];
.visible .entry k({parameters}) {directives} {{
.reg .pred %p<9>; .reg .b16 %h<9>; .reg .b32 %r<40>; .reg .b64 %rd<9>;
.reg .b32 %i, %s, %own; .reg .b64 %out, %a, %b, %mine, %theirs;
mov.u32 %i, %tid.x; mov.u32 %s, smem; mad.lo.u32 %own, %i, 4, %s;
ld.param.u64 %out, [p0]; mad.wide.u32 %mine, %i, 4, %out;
{loads}
{body}
}}"""


def pointer(array, writable=True):
    """An int is a count of words that hold nothing."""
    size = 4 * array if isinstance(array, int) else array.nbytes
    made = sim.Pointer(sim.Allocation(size), 0, size, writable)
    if not isinstance(array, int):
        made.write(array)
    return made


def run(body, out, *inputs, threads=32, blocks=1, header="", directives="", **options):
    """`%out`, `%a` and `%b` are the arguments, and `%s` is shared memory. `%mine`, `%theirs` and
    `%own` point to word `%i` of `%out`, `%a` and `%s`. Gives the words of `out`."""
    arguments = [x if (hasattr(x, "size") and not hasattr(x, "dtype")) or isinstance(x, sim.TensorMap) else pointer(x) for x in (out, *inputs)]  # fmt: skip
    is_map = [isinstance(x, sim.TensorMap) for x in arguments]
    parameters = [f".param .align 64 .b8 p{n}[128]" if m else f".param .u64 p{n}" for n, m in enumerate(is_map)]  # fmt: skip
    loads = [f"mov.b64 %{name}, p{n};" if is_map[n] else f"ld.param.u64 %{name}, [p{n}];" for n, name in enumerate("ab"[: len(inputs)], 1)]  # fmt: skip
    loads.append("mad.wide.u32 %theirs, %i, 4, %a;")
    parts = {"parameters": ", ".join(parameters), "loads": " ".join(loads), "body": body}
    module = sim.parse_ptx(KERNEL.format(header=header, directives=directives, **parts))
    sim.launch(module, "k", blocks, threads, arguments, shared_bytes=16384, **options)
    return arguments[0].read().view(np.uint32)


def trips(check, match, *args, **options):
    with pytest.raises(sim.SanitizerError, match=match) as caught:
        run(*args, **options)
    assert caught.value.check == check
    return caught.value


def without(body, line):
    assert line in body
    return body.replace(line, "", 1)
