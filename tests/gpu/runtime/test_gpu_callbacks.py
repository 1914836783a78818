"""Python callbacks in compiled programs."""

import numpy as np
import pytest
from support import hlo

from hlocheck import gpu, ir
from hlocheck.ir.rewrite import rewrite_module

CALLBACK = 'custom_call_target="xla_ffi_python_cpu_callback"'
# It counts down. Even trips call back, and odd ones negate.
LOOP = hlo(f"""x = f32[2] parameter(0)\ntrips = s32[] parameter(1)
    r = while(tuple(trips, x)), condition={{ p = (s32[], f32[2]) parameter(0)
        i = get-tuple-element(p), index=0\nc = compare(i, s32[] constant(0)), direction=GT
    }}, body={{ p = (s32[], f32[2]) parameter(0)
        i = get-tuple-element(p), index=0\nx = get-tuple-element(p), index=1
        even = compare(remainder(i, s32[] constant(2)), s32[] constant(0)), direction=EQ
        y = conditional(even, x, x), true_computation={{ x = f32[2] parameter(0)
            asked = f32[2] custom-call(x), {CALLBACK}
        }}, false_computation={{ x = f32[2] parameter(0)\nn = negate(x) }}
        t = tuple(subtract(i, s32[] constant(1)), y)
    }}""")
X = np.float32([1, 2])


def calling(function, module=LOOP):
    def attach(b, op):
        return b.copy(op, op.operands, callback=function) if op.opcode == "custom-call" else None

    return rewrite_module(module, attach)


def test_a_callback_runs_each_time_that_it_is_reached(device):
    seen = []
    program = gpu.compile(calling(lambda x: seen.append(x.tolist()) or [x + 10]), device)
    assert program.run(X, 4)[1].tolist() == [1, 2]
    assert seen == [[1, 2], [-11, -12]]


def test_one_with_no_function_is_unsupported_only_when_reached(device):
    program = gpu.compile(LOOP, device)
    assert program.run(X, 1)[1].tolist() == [-1, -2]
    with pytest.raises(ir.UnsupportedError, match=r"calls Python.*%asked"):
        program.run(X, 2)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: [1 / 0], "ZeroDivisionError"),
        (lambda x: [x[:1]], r"must be f32\[2\]"),
        (lambda x: [], ""),
    ],
)
def test_a_callback_that_fails_is_named(device, function, reason):
    with pytest.raises(ir.ExecutionError, match=f"callback failed: .*{reason}.*%asked"):
        gpu.compile(calling(function), device).run(X, 2)


def test_tokens_pass_through_and_prints_are_dropped(device):
    text = f"""x = f32[2] parameter(0)\neffect = token[] after-all()
        printed = token[] custom-call(effect, x), {CALLBACK}, custom_call_has_side_effect=true
        io = (token[], f32[2]) custom-call(printed, x), {CALLBACK}, custom_call_has_side_effect=true
        r = get-tuple-element(io), index=1"""
    seen = []
    module = calling(lambda token, x: seen.append(token.size) or [token, x * 3], hlo(text))
    assert (gpu.compile(module, device).run(X).tolist(), seen) == ([3, 6], [0])
