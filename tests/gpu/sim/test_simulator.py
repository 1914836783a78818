"""The simulator by itself: hand-written CUDA, and values that follow from the PTX ISA manual."""

import random
from fractions import Fraction

import numpy as np
import pytest

from hlocheck import gpu, ir
from hlocheck.gpu import sim
from hlocheck.gpu.codegen import nvrtc
from hlocheck.gpu.devices.simulator import KernelFault
from hlocheck.gpu.sim.engine.arithmetic import floats

INF, NAN = np.inf, np.nan


def launch(device, body, output, *inputs, threads=None, blocks=1, measure=False, shared_bytes=0):
    """`out`, `a`, `b` and `c` are the arrays, and `i` the thread. An int as `output` is a count of unset ints."""
    names = {
        "float32": "float",
        "float64": "double",
        "int32": "int",
        "uint32": "unsigned",
        "int64": "long long",
        "uint16": "unsigned short",
    }
    arrays = [np.empty(output, np.int32) if isinstance(output, int) else output, *inputs]
    parameters = ", ".join(
        f"{names[x.dtype.name]}* {name}"
        for x, name in zip(arrays, ["out", "a", "b", "c"], strict=False)
    )
    source = f'extern "C" __global__ void k({parameters}) {{ int i = blockIdx.x * blockDim.x + threadIdx.x; {body} }}'
    with device.activate():
        spans = [device.allocate(x.nbytes) for x in arrays]
        for span, x in list(zip(spans, arrays, strict=True))[isinstance(output, int) :]:
            device.write(span, x)
        figures = device.launch(
            nvrtc.compile_cuda(source, device.arch),
            "k",
            (blocks, 1, 1),
            (threads or len(arrays[0]), 1, 1),
            spans,
            measure,
            shared_bytes,
        )
        return figures if measure else device.read(spans[0]).view(arrays[0].dtype)


f32, f64, i32, u32 = np.float32, np.float64, np.int32, np.uint32
ULP = 2.0**-23
INSTRUCTIONS = [
    (
        "__float2int_rn(a[i])",
        i32([0, 2, -2, 0, 2**31 - 1, -(2**31)]),
        f32([0.5, 1.5, -2.5, NAN, 3e9, -INF]),
    ),
    ("__float2int_rd(a[i])", i32([0, -1]), f32([0.9, -0.1])),
    ("__float2uint_ru(a[i])", u32([1, 0]), f32([0.1, -5])),
    ("__int2float_rz(a[i])", f32([2**24 + 2, -(2**24) - 2]), i32([2**24 + 3, -(2**24) - 3])),
    ("__ll2float_rn(a[i])", f32([2.0**60 + 2.0**37]), np.int64([2**60 + 2**36 + 1])),
    (
        "__double2float_ru(a[i])",
        f32([1 + ULP, -1, -3.4028235e38]),
        f64([1 + 1e-12, -1 - 1e-12, -1e300]),
    ),
    (
        "__fadd_rd(a[i], b[i])",
        f32([1 - ULP / 2, -0.0, 3.4028235e38]),
        f32([1, 1, 3e38]),
        f32([-1e-30, -1, 3e38]),
    ),
    ("__fmul_ru(a[i], b[i])", f32([1 + 3 * ULP]), f32([1 + ULP]), f32([1 + ULP])),
    ("__dadd_rz(a[i], b[i])", f64([1 - 2.0**-53]), f64([1]), f64([-1e-300])),
    # The exact sum is just above a tie, which a sum rounded to f64 first would lose.
    (
        "fmaf(a[i], b[i], c[i])",
        f32([1 + 2.0**-11 + ULP]),
        f32([1 + 2.0**-12]),
        f32([1 + 2.0**-12]),
        f32([2.0**-80]),
    ),
    (
        "fma(a[i], b[i], c[i])",
        f64([2.0**-104, 1e308]),
        f64([1 + 2.0**-52, 2]),
        f64([1 + 2.0**-52, 1e308]),
        f64([-1 - 2.0**-51, -1e308]),
    ),
    ("fminf(a[i], b[i])", f32([1, -0.0]), f32([NAN, 0]), f32([1, -0.0])),
    ("__saturatef(a[i])", f32([0, 1, 0]), f32([NAN, 7, -1])),
    ("__mulhi(a[i], b[i])", i32([-1, 2**30]), i32([-1, -(2**31)]), i32([1, -(2**31)])),
    ("a[i] / b[i] * 10 + a[i] % b[i]", i32([-31, -29]), i32([-7, 7]), i32([2, -2])),
    ("__clz(a[i]) * 100 + __popc(a[i])", i32([3200, 32, 2902]), i32([0, -1, 5])),
    ("__brev(a[i])", u32([0xC0000000 | 1 << 23]), u32([0x103])),
    ("__byte_perm(a[i], b[i], 0x4503)", u32([0x55661144]), u32([0x44332211]), u32([0x88776655])),
    ("__funnelshift_l(a[i], b[i], 4)", u32([0x2F]), u32([0xF0000000]), u32([2])),
    (
        "__shfl_down_sync(~0u, a[i], 3, 8)",
        i32([n + 3 if n % 8 < 5 else n for n in range(32)]),
        i32(range(32)),
    ),
    ("__shfl_up_sync(~0u, a[i], 1)", i32([0, *range(31)]), i32(range(32))),
    ("__shfl_xor_sync(~0u, a[i], 5)", i32([n ^ 5 for n in range(64)]), i32(range(64))),
    ("__ballot_sync(~0u, a[i] % 2)", u32([0xAAAAAAAA] * 32), i32(range(32))),
]


@pytest.mark.parametrize("row", INSTRUCTIONS, ids=lambda row: row[0])
def test_instructions(device, row):
    expression, expected, *inputs = row
    assert (
        launch(device, f"out[i] = {expression};", np.zeros_like(expected), *inputs).tobytes()
        == expected.tobytes()
    )


def test_half_conversions_round_to_even(device):
    body = 'asm("cvt.rn.f16.f32 %0, %1;" : "=h"(out[i]) : "f"(a[i]));'
    assert launch(device, body, np.zeros(3, np.uint16), f32([2049, 2051, 65520])).tolist() == [
        0x6800,
        0x6802,
        0x7C00,
    ]


def test_f64_fma_is_exact():
    generator = np.random.default_rng(0)
    a, b = generator.standard_normal((2, 2000)) * 2.0 ** generator.integers(-520, 500, (2, 2000))
    c = -a * b * (1 + generator.integers(-3, 4, 2000) * 2.0**-52)
    with np.errstate(all="ignore"):
        result = floats.fma(a, b, c, "rn")
    assert result.tolist() == [
        float(Fraction(x) * Fraction(y) + Fraction(z)) for x, y, z in zip(a, b, c, strict=True)
    ]


def test_the_maths_library_with_its_calls_and_local_arrays(device):
    x = f64([1e22, -3e300, 0.5])
    np.testing.assert_allclose(
        launch(device, "out[i] = pow(2.5, sin(a[i]));", x * 0, x), 2.5 ** np.sin(x), rtol=1e-14
    )


def test_divergent_threads_meet_at_a_shuffle(device):
    body = "int steps = 0; for (int n = a[i]; n > 1; ++steps) n = n % 2 ? 3 * n + 1 : n / 2; out[i] = __shfl_xor_sync(~0u, steps, 1);"
    assert launch(device, body, 32, i32([27, 6] * 16)).tolist() == [8, 111] * 16


def test_atomics_take_turns(device):
    tickets = launch(
        device, "out[i] = atomicAdd(a + i % 2, 1);", 96, i32([0, 0]), threads=32, blocks=3
    )
    assert sorted(tickets[::2]) == list(range(48))
    swap = "int seen = 0, old; do { old = seen; seen = atomicCAS(out, old, old + i); } while (seen != old);"
    assert launch(device, swap, i32([0]), threads=40).tolist() == [780]


SHARED = "__shared__ int s[64]; s[i] = i; "


@pytest.mark.parametrize(
    ("check", "body"),
    [
        ("bounds", "out[i + 1] = 0;"),
        ("bounds", "out[i] = a[i - 1];"),
        ("bounds", SHARED + "__syncthreads(); out[i] = s[i + a[1]];"),
        ("alignment", "out[i] = ((int2*)(a + a[1]))->y + ((int2*)(a + a[1]))->x;"),
        ("uninitialised", "out[i] += 1;"),
        ("uninitialised", "if (i) out[i] = 0;"),
        ("uninitialised", "__shared__ int s[128]; s[i] = i; __syncthreads(); out[i] = s[2 * i];"),
        ("race", SHARED + "out[i] = s[63 - i];"),
        ("race", SHARED + "__syncthreads(); out[i] = s[63 - i]; ((volatile int*)s)[i] = 0;"),
        ("race", "out[i] = 0; a[0] = i;"),
        ("race", "out[i] = a[0]; atomicAdd(a, 1);"),
        (
            "barrier",
            'if (a[i] % 2) { out[i] = 1; asm volatile("bar.sync 0; // odd"); } else { asm volatile("bar.sync 0;"); out[i] = 2; }',
        ),
        ("barrier", "if (a[i] % 2) out[i] = __shfl_sync(~0u, i, 0); __syncthreads();"),
        ("trap", "if (a[i] == 7) __trap();"),
    ],
)
def test_each_check_has_a_kernel_that_trips_it(check, body):
    with pytest.raises(KernelFault) as caught:
        launch(gpu.Simulator(), body, 64, i32(range(64)))
    assert caught.value.failure == check


def test_a_barrier_orders_one_block_but_not_two():
    body = "a[i] = i; __syncthreads(); out[i] = a[63 - i];"
    assert launch(gpu.Simulator(), body, 64, i32([0] * 64)).tolist() == list(range(63, -1, -1))
    with pytest.raises(KernelFault, match="race: block"):
        launch(gpu.Simulator(), body, 64, i32([0] * 64), threads=32, blocks=2)


def test_an_endless_kernel_is_stopped():
    module = sim.parse_ptx(".visible .entry k() {\n$L: bra $L;\n}")
    with pytest.raises(sim.SanitizerError, match="hang"):
        sim.launch(module, "k", 1, 1, [], max_steps=100)


def test_an_unknown_instruction_is_an_error():
    with pytest.raises(ir.UnsupportedError, match="does not implement vabsdiff"):
        launch(
            gpu.Simulator(), 'asm("vabsdiff.s32.s32.s32 %0, %1, %1;" : "=r"(out[i]) : "r"(i));', 32
        )


def test_counters():
    body = "__shared__ int s[1024]; s[i * 32] = a[i * 2]; __syncthreads(); out[i] = s[0];"
    figures = launch(gpu.Simulator(), body, 32, i32(range(64)), measure=True)
    assert (figures["global_bytes_read"], figures["global_sectors"], figures["bank_conflicts"]) == (
        128,
        8 + 4,
        31,
    )


def test_the_simulator_agrees_with_hardware(device):
    if device.is_simulated:
        pytest.skip("needs a GPU")
    source = random.Random(0)
    a, b, c = (
        f32([source.gauss(0, 1) * 2.0 ** source.randint(-140, 60) for _ in range(1024)])
        for _ in range(3)
    )
    for expression in [
        "fmaf(a[i], b[i], c[i])",
        "a[i] / b[i]",
        "__fadd_rz(a[i], b[i])",
        "sqrtf(fabsf(a[i]))",
        "__float2int_rn(a[i])",
        "fmodf(a[i], b[i])",
        "fma(double(a[i]) / 3, double(b[i]) / 7, double(c[i]))",
    ]:
        results = [
            launch(each, f"out[i] = {expression};", a * 0, a, b, c)
            for each in (device, gpu.Simulator())
        ]
        np.testing.assert_array_equal(*results, err_msg=expression)
