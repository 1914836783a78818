"""The simulator's matrix and copy instructions, against the PTX ISA manual's fragment layouts."""

import ml_dtypes
import numpy as np
import pytest

from hlocheck import gpu
from hlocheck.gpu import sim
from hlocheck.gpu.codegen import nvrtc
from hlocheck.gpu.devices.simulator import KernelFault
from tests.gpu.sim.test_simulator import f32, i32, launch, u32

# The manual's formulas: (row, column) of element `i`, for `g = lane >> 2` and `t = lane % 4`.
HALVES = (
    lambda g, t, i: (g if i < 2 or 4 <= i < 6 else g + 8, t * 2 + (i & 1) + (8 if i >= 4 else 0)),
    lambda g, t, i: (t * 2 + (i & 1) + (8 if i >= 2 else 0), g),
)
BYTES = (
    lambda g, t, i: (g if i < 4 or 8 <= i < 12 else g + 8, t * 4 + (i & 3) + (16 if i >= 8 else 0)),
    lambda g, t, i: (t * 4 + (i & 3) + (16 if i >= 4 else 0), g),
)
WORDS = (
    lambda g, t, i: (g if i in (0, 2) else g + 8, t if i < 2 else t + 4),
    lambda g, t, i: (t if i == 0 else t + 4, g),
)
MMA = {
    "m16n8k16.row.col.f32.f16.f16.f32": (np.float16, 16, HALVES),
    "m16n8k8.row.col.f32.f16.f16.f32": (np.float16, 8, HALVES),
    "m16n8k16.row.col.f32.bf16.bf16.f32": (ml_dtypes.bfloat16, 16, HALVES),
    "m16n8k32.row.col.s32.s8.s8.s32": (np.int8, 32, BYTES),
    "m16n8k8.row.col.f32.tf32.tf32.f32": (np.float32, 8, WORDS),
}


def accumulator(g, t, i):
    return g if i < 2 else g + 8, t * 2 + (i & 1)


def fragments(matrices, place):
    count = matrices[0].size // 32
    values = [m[place(n >> 2, n % 4, i)] for m in matrices for n in range(32) for i in range(count)]
    return np.array(values, matrices.dtype).view(u32)


def run_mma(device, form, a, b, c, condition="true"):
    _, _, (a_place, b_place) = MMA[form]
    inputs = fragments(a, a_place), fragments(b, b_place), fragments(c, accumulator)
    threads = 32 * len(a)
    counts = [4, *(x.size // threads for x in inputs)]
    numbers = iter(range(14))
    lists = ", ".join("{" + ", ".join(f"%{next(numbers)}" for _ in range(n)) + "}" for n in counts)
    out, *ins = (
        [f"({name}[i * {n} + {k}])" for k in range(n)]
        for name, n in zip(["out", "a", "b", "c"], counts, strict=True)
    )
    results = ", ".join(f'"=r"{x}' for x in out)
    operands = ", ".join(f'"r"{x}' for group in ins for x in group)
    body = f'if ({condition}) asm volatile("mma.sync.aligned.{form} {lists};" : {results} : {operands});'
    return launch(device, body, np.zeros(threads * 4, u32), *inputs, threads=threads)


@pytest.mark.parametrize("form", MMA)
def test_mma(device, form):
    (dtype, k, _), generator = MMA[form], np.random.default_rng(0)
    a, b, c = (generator.integers(-100, 100, (3, *dims)) for dims in [(16, k), (k, 8), (16, 8)])
    total = i32 if "s32" in form else f32
    expected = (a @ b + c).astype(total)
    expected[1] = 0
    result = run_mma(device, form, a.astype(dtype), b.astype(dtype), total(c), "i / 32 != 1")
    assert result.tolist() == fragments(expected, accumulator).tolist()


def test_mma_ignores_the_low_bits_of_tf32_and_truncates_its_sum():
    a, b, c = np.zeros((1, 16, 8), f32), np.ones((1, 8, 8), f32), np.ones((1, 16, 8), f32)
    a[0, 0, 0], a[0, 1, 0] = 1 + 2.0**-10 + 2.0**-11, 2.0**-23 * 0.75
    result = run_mma(gpu.Simulator(), "m16n8k8.row.col.f32.tf32.tf32.f32", a, b, c).view(f32)
    assert (result[0], result[16]) == (2 + 2.0**-10, 1)


def test_mma_needs_its_whole_warp():
    a, b, c = np.zeros((1, 16, 8), f32), np.ones((1, 8, 8), f32), np.ones((1, 16, 8), f32)
    with pytest.raises(KernelFault, match="barrier: only 20 lanes"):
        run_mma(gpu.Simulator(), "m16n8k8.row.col.f32.tf32.tf32.f32", a, b, c, "i < 20")


def address(pointer):
    return f'"r"((unsigned)__cvta_generic_to_shared({pointer}))'


def ldmatrix(tiles, modifier, pointer):
    registers = ", ".join(f"%{n}" for n in range(tiles))
    results = ", ".join(f'"=r"(out[i * {tiles} + {n}])' for n in range(tiles))
    return f'asm volatile("ldmatrix.sync.aligned.m8n8.x{tiles}{modifier}.shared.b16 {{{registers}}}, [%{tiles}];" : {results} : {address(pointer)} : "memory");'


@pytest.mark.parametrize("tiles", [1, 2, 4])
@pytest.mark.parametrize("modifier", ["", ".trans"])
def test_ldmatrix(device, tiles, modifier):
    rows = np.arange(64 * 8, dtype=np.uint16).reshape(64, 8)
    body = "__shared__ uint4 s[64]; s[i] = ((uint4*)a)[i]; __syncthreads();"
    body += ldmatrix(tiles, modifier, "s + 63 - i")
    result = launch(device, body, np.zeros(64 * tiles, u32), rows.ravel(), threads=64)
    matrices = rows[::-1].reshape(2, 4, 8, 8)
    matrices = matrices.swapaxes(2, 3) if modifier else matrices
    assert result.view(np.uint16).tolist() == [
        matrices[warp, tile, lane // 4, lane % 4 * 2 + half]
        for warp in range(2)
        for lane in range(32)
        for tile in range(tiles)
        for half in range(2)
    ]


def test_ldmatrix_has_bank_conflicts_unless_rows_are_swizzled():
    def conflicts(row):
        body = "__shared__ uint4 s[256]; for (int n = i; n < 256; n += 32) s[n] = uint4{}; __syncwarp();"
        body += ldmatrix(4, "", f"s + {row}")
        return launch(gpu.Simulator(), body, 128, threads=32, measure=True)["bank_conflicts"]

    assert (conflicts("i * 8"), conflicts("i * 8 + i % 8")) == (4 * 7, 0)


@pytest.mark.parametrize(
    ("instruction", "a", "b", "expected"),
    [
        ("cvt.rn.f16x2.f32 %0, %1, %2", [1, 2051], [-2, 1e9], [0x3C00C000, 0x68027C00]),
        ("cvt.rn.bf16x2.f32 %0, %1, %2", [1, 257], [-2, 259], [0x3F80C000, 0x43804382]),
        ("cvt.rna.tf32.f32 %0, %1", [2049, -2049, 2048.5, np.inf], [0] * 4, f32([2050, -2050, 2048, np.inf]).view(u32)),
    ],
)  # fmt: skip
def test_conversions(device, instruction, a, b, expected):
    body = f'asm("{instruction};" : "=r"(out[i]) : "f"(a[i]), "f"(b[i]));'
    assert launch(device, body, np.zeros(len(a), u32), f32(a), f32(b)).tolist() == list(expected)


def copy(target, source, width=4, size=None):
    operands = f'{address(target)}, "l"({source}), "r"({size or width})'
    return f'asm volatile("cp.async.{"cg" if width == 16 else "ca"}.shared.global [%0], [%1], {width}, %2;" :: {operands} : "memory");'


def ptx(instruction):
    return f'asm volatile("{instruction};" ::: "memory");'


COMMIT, WAIT, SYNC = ptx("cp.async.commit_group"), ptx("cp.async.wait_all"), "__syncthreads();"
SHARED = "__shared__ __align__(16) int s[256];"
TWO_GROUPS = SHARED + copy("s + i", "a + i") + COMMIT + copy("s + 64 + i", "a + i") + COMMIT


def test_cp_async_fills_with_zeros_and_reads_nothing_past_its_size(device):
    values = i32(range(1, 43))
    body = SHARED + copy("s + 4 * i", "a + 4 * i", 16, "max(0, min(16, 168 - 16 * i))") + WAIT
    body += SYNC + "for (int n = i; n < 128; n += 32) out[n] = s[n];"
    assert launch(device, body, 128, values, threads=32).tolist() == [*values, *[0] * 86]


def test_wait_group_lands_all_but_the_newest_groups(device):
    body = TWO_GROUPS + ptx("cp.async.wait_group 1") + SYNC + "out[i] = s[63 - i];"
    assert launch(device, body, 64, i32(range(64))).tolist() == list(range(63, -1, -1))


def test_cp_async_is_counted():
    body = SHARED + copy("s + 2 * i", "a + 2 * i") + WAIT
    figures = launch(gpu.Simulator(), body, 32, i32(range(64)), measure=True)
    keys = "global_bytes_read", "global_sectors", "bank_conflicts"
    assert [figures[key] for key in keys] == [128, 8, 1]


def test_a_warp_barrier_orders_a_warp(device):
    body = (
        SHARED
        + "s[i] = i; __syncwarp(); int x = s[i ^ 1]; __syncwarp(); s[i] = x + 1; __syncwarp(); out[i] = s[i ^ 2];"
    )
    assert launch(device, body, 64).tolist() == [(n ^ 3) + 1 for n in range(64)]


@pytest.mark.parametrize(
    ("check", "body"),
    [
        ("uninitialised", TWO_GROUPS + SYNC + "out[i] = s[i];"),
        ("uninitialised", TWO_GROUPS + ptx("cp.async.wait_group 1") + "out[i] = s[64 + i];"),
        ("uninitialised", SHARED + copy("s + i", "a + i") + ptx("cp.async.wait_group 0") + "out[i] = s[i];"),
        ("race", TWO_GROUPS + SYNC + WAIT + "out[i] = s[63 - i];"),
        ("race", TWO_GROUPS + SYNC + "s[63 - i] = 0;" + SYNC + WAIT + "out[i] = 0;"),
        ("race", TWO_GROUPS + WAIT + SYNC + "out[i] = s[63 - i];" + copy("s + i", "a + i")),
        ("bounds", SHARED + copy("s + i", "a + i + 1") + WAIT),
        ("alignment", SHARED + copy("s + 4 * i", "a + a[1]", 16) + WAIT),
        ("alignment", SHARED + "s[i] = i;" + SYNC + ldmatrix(1, "", "s + a[1]")),
        ("race", SHARED + "((int4*)s)[i] = int4{};" + ldmatrix(1, "", "s + 4 * i")),
        ("race", SHARED + "s[i] = i; __syncwarp(); out[i] = s[i ^ 32];"),
        ("race", SHARED + "s[i] = i; __syncwarp(); out[i] = s[i ^ a[1]]; s[i] = 0; __syncwarp(); a[i] = s[i ^ 2];"),
    ],
)  # fmt: skip
def test_a_missing_wait_or_barrier_is_caught(check, body):
    with pytest.raises(KernelFault) as caught:
        launch(gpu.Simulator(), body, 64, i32(range(64)))
    assert caught.value.failure == check


DYNAMIC = "extern __shared__ int s[]; extern __shared__ unsigned t[]; s[threadIdx.x * 400] = i; __syncthreads(); out[i] = t[(threadIdx.x ^ 33) * 400];"


def test_dynamic_shared_memory_beyond_48_kb(device):
    result = launch(device, DYNAMIC, 128, threads=64, blocks=2, shared_bytes=63 * 1600 + 4)
    assert result.tolist() == [n ^ 33 for n in range(128)]


def test_dynamic_shared_memory_is_bounded():
    with pytest.raises(KernelFault, match="bounds"):
        launch(gpu.Simulator(), DYNAMIC, 64, shared_bytes=63 * 1600)
    with pytest.raises(KernelFault, match=r"launch: .* a block on sm_90 can have 232,448"):
        launch(gpu.Simulator(), DYNAMIC, 64, shared_bytes=232_449)


def test_a_launch_that_its_budget_cannot_cover_is_stopped_early():
    source = (
        'extern "C" __global__ void k(int n) { for (int i = 0; i != n; i += 2) __syncthreads(); }'
    )
    module = sim.parse_ptx(nvrtc.compile_cuda(source, "sm_90").ptx)
    for blocks, trips in [(2**31 - 1, 2), (1, 1)]:
        budget = sim.Budget(10**7)
        with pytest.raises(sim.BudgetError):
            sim.launch(module, "k", blocks, 256, [np.int32(trips)], budget=budget)
        assert budget.spent < 10**6
