"""What a real CuPy, NVRTC, NCCL or XLA would do to a run, shown with stand-ins."""

import gc
import json
import os
import re
import runpy
import sys
import tomllib
import weakref
from pathlib import Path
from types import SimpleNamespace

import models
import numpy as np
import on_a_gpu
import pytest
from support import bundled, hlo, normal

from hlocheck import gpu, ir, ref
from hlocheck.difftest.backends.xla import XlaBackend
from hlocheck.difftest.bench import timing
from hlocheck.difftest.bench.layouts import in_memory_order
from hlocheck.gpu.codegen import cubin, nvrtc
from hlocheck.gpu.devices import cluster, cuda, nccl
from hlocheck.gpu.runtime import arrays
from tests.gpu.devices.test_cuda_device import fake_cupy, machine  # noqa: F401 - a fixture
from tests.gpu.runtime.test_runtime import THREE_LAUNCHES

# ruff: noqa: F811
ROOT = Path(__file__).parents[3]
STEP = hlo(
    "w = f32[3,5] parameter(0)\nx = f32[3,5] parameter(1)\nr = tuple(add(w, x), multiply(w, x))",
    "input_output_alias={ {0}: (0, {}) }",
)
SPILLING = """extern "C" __global__ void __launch_bounds__(1024, 2) crowded(volatile float* p) {
  float x[64];
  for (int i = 0; i < 64; ++i) x[i] = p[i];
  for (int i = 0; i < 64; ++i) p[i] = x[63 - i];
}
extern "C" __global__ void indexed(int* p) {
  int x[9];
  for (int i = 0; i < 9; ++i) x[p[i] % 9] = i;
  p[0] = x[p[10]];
}"""


def test_a_compile_with_no_report_still_has_its_registers(monkeypatch):
    compile_, flags = nvrtc._compile, []
    expected = gpu.compile(STEP, "simulator").summary()
    monkeypatch.setattr(
        nvrtc, "_compile", lambda s, f: (*compile_(s, flags.extend(f) or f)[:2], "")
    )
    assert gpu.compile(STEP, "simulator").summary() == expected
    assert ("--no-cache" in flags) == (tuple(map(int, nvrtc.version().split("."))) >= (12, 9))


def test_the_cubin_says_what_the_report_says():
    binary = nvrtc.compile_cuda(SPILLING, "sm_90")
    found = cubin.resources(binary.cubin, binary.ptx)
    for report in binary.log.split("Compiling entry function '")[1:]:
        registers, spills, _ = found.pop(report.partition("'")[0])
        assert registers == int(re.search(r"Used (\d+) reg", report)[1])
        assert bool(spills) == report.startswith("crowded") == (" 0 bytes spill" not in report)
    assert not found


def test_only_the_extras_choose_a_version_of_cuda():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert not [x for x in project["dependencies"] if "<" in x.partition(";")[0] and "cuda" in x]
    for extra in ("cuda12", "cuda13"):  # CuPy compiles a strided copy from the runtime's headers.
        assert any("nvidia-cuda-runtime" in x for x in project["optional-dependencies"][extra])


def test_a_dense_argument_is_copied_with_no_headers(machine):
    program, w = gpu.compile(STEP, machine(1, has_headers=False)[0]), normal(3, 5)
    given = fake_cupy.asarray(w)
    np.testing.assert_array_equal(program.run(given, w)[0].get(), w + w)
    np.testing.assert_array_equal(given.get(), w)


def test_tests_collect_without_ray_or_playwright(monkeypatch):
    for name in ("ray", "playwright"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(pytest.skip.Exception, match="ray"):
        runpy.run_path(str(ROOT / "tests/difftest/campaign/test_ray.py"))
    runpy.run_path(str(ROOT / "tests/difftest/campaign/test_page.py"))


@pytest.mark.parametrize(("kind", "platforms"), [("cuda", None), ("simulator", "cpu")])
def test_a_run_on_a_gpu_lets_jax_see_it(monkeypatch, kind, platforms):
    monkeypatch.setattr(os, "environ", {"HLOCHECK_DEVICE": kind})
    runpy.run_path(str(ROOT / "tests/conftest.py"))
    assert os.environ.get("JAX_PLATFORMS") == platforms


@pytest.mark.parametrize("names_a_stream", [False, True])
@pytest.mark.parametrize("place", [np.asarray, fake_cupy.asarray])
def test_a_run_leaves_the_callers_stream_current(machine, names_a_stream, place):
    program, mine = gpu.compile(THREE_LAUNCHES, machine(1)[0]), fake_cupy.Stream(True).use()
    x = place(normal(16))
    for _ in range(3):
        program.run(x, stream=fake_cupy.Stream(True) if names_a_stream else None)
        assert fake_cupy.current_stream() is mine


def test_another_librarys_array_is_held_until_its_kernels_have_run(machine):
    device, w = machine(1)[0], normal(3, 5)
    program = gpu.compile(STEP, device)
    program.run(w, w)
    watched = weakref.ref(foreign := fake_cupy.Foreign(w))
    total, _ = program.run(w, foreign)
    del foreign
    gc.collect()
    np.testing.assert_array_equal(total.get(), w + w)
    device.synchronize()
    assert watched() is None


@pytest.mark.parametrize("is_versioned", [True, False])
@pytest.mark.parametrize(("name", "other"), [("bf16", "u16"), ("f8e4m3fn", "f8e5m2")])
def test_types_that_cupy_refuses_through_dlpack_keep_their_meaning(
    machine, name, other, is_versioned
):
    device, values = machine(1)[0], normal(3, 5).astype(ir.element_type(name).dtype)
    foreign = fake_cupy.Foreign(values, is_versioned)
    with pytest.raises(NotImplementedError):
        fake_cupy.from_dlpack(foreign)
    text = "x = {}[3,5] parameter(0)\ny = f32[3,5] convert(x)"
    result = gpu.compile(ir.parse(text.format(name)), device).run(foreign)
    np.testing.assert_array_equal(result.get(), np.float32(values))
    with pytest.raises(ir.InputError, match=other):
        gpu.compile(ir.parse(text.format(other)), device).run(foreign)
    device.synchronize()


PIPELINE = """x = f32[4] parameter(0)\nt = token[] after-all()
    s = (f32[4], u32[], token[]) send(x, t), channel_id=1, PAIRS
    r = (f32[4], u32[], token[]) recv(t), channel_id=1, PAIRS
    d = token[] send-done(s), channel_id=1\nv = (f32[4], token[]) recv-done(r), channel_id=1
    y = get-tuple-element(v), index=0"""


@pytest.mark.parametrize("options", [{"ragged": "nccl"}, {"barrier": "nccl"}, None])
def test_nothing_is_allocated_once_the_devices_have_started(monkeypatch, options):
    pairs = 'frontend_attributes={_xla_send_recv_source_target_pairs="{{0,1},{1,0}}"}'
    module, args = hlo(PIPELINE.replace("PAIRS", pairs)), [[normal(4, seed=n)] for n in range(2)]
    if options:
        case = bundled("collectives/ragged_all_to_all_4")
        module, args = case.module, case.device_args
    started, allocate = set(), gpu.Simulator.allocate
    thread = cluster.threading.current_thread

    def before_the_start(*args, **kwargs):
        assert thread() not in started
        return allocate(*args, **kwargs)

    monkeypatch.setattr(cluster.Cluster, "start_together", lambda _: started.add(thread()))
    monkeypatch.setattr(gpu.Simulator, "allocate", before_the_start)
    results = gpu.compile(module, gpu.Simulator(), **options or {}).run_replicated(args)
    np.testing.assert_equal(results, ref.run_replicated(module, args))
    assert len(started) == len(args)


def test_each_gpu_gets_a_cubin_of_its_own(machine, monkeypatch):
    monkeypatch.setattr(nccl, "installed_version", int)
    module = models.matmul("bf16", 128, 128, 128)
    args = [[np.ones(p.shape.dims, p.shape.type.dtype) for p in module.entry.parameters]] * 2
    program = gpu.compile(module, machine(2, archs=[90, 86])[0], autotune=False)
    np.testing.assert_equal(program.run_replicated(args), ref.run_replicated(module, args))
    assert program.summary()["arch"] == "sm_90,sm_86"


def test_communicators_that_lie_unused_are_freed(machine):
    device, log = machine(8)
    devices, usual = device.cluster(8), (0, 1)
    for group in [(a, b) for a in range(2, 8) for b in range(a)]:
        devices.connect([usual, group])
    made, freed = (sum(name == call for name, _ in log) for call in ("initAll", "abort"))
    assert (made, made - freed // 2) == (28, 8)


@pytest.mark.parametrize(("words", "stops"), [("CUDA_ERROR_ILLEGAL_ADDRESS", 1), ("bad shape", 0)])
def test_an_xla_worker_is_replaced_after_a_cuda_error(monkeypatch, words, stops):
    def call(function, *_, **__):
        if function == "run":
            raise ir.ExecutionError(f"INTERNAL: {words}")

    stopped = []
    worker = SimpleNamespace(call=call, stop=lambda: stopped.append(1))
    monkeypatch.setattr(XlaBackend, "_worker", lambda *_: worker)
    with pytest.raises(ir.ExecutionError, match=words):
        XlaBackend().run(THREE_LAUNCHES, [[normal(16)]])
    assert len(stopped) == stops


@pytest.mark.parametrize("opcode", ["negate", "abs"])
def test_a_nan_keeps_its_sign_and_payload_for_a_total_order(device, opcode):
    module = hlo(f"""x = f32[4] parameter(0)\ny = {opcode}(x)
        r = sort(y), dimensions={{0}}, to_apply={{ a = f32[] parameter(0)\nb = f32[] parameter(1)
        l = pred[] compare(a, b), direction=LT, type=TOTALORDER }}""")
    x = np.uint32([0x7FC00001, 0xFFC00002, 0x3F800000, 0xFF800000]).view(np.float32)
    assert gpu.compile(module, device).run(x).tobytes() == ref.run(module, x).tobytes()


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(timing, "_ROUNDS", 1)
    monkeypatch.setattr(timing, "_BATCH", 1)
    monkeypatch.setattr(timing, "_xla_milliseconds", lambda *_: 1.0)


def test_bench_goes_on_where_the_reference_would_need_too_much_memory(machine, quick):
    program = gpu.compile(models.attention("f32", 32, 32, 8), machine(1)[0])
    with ir.limits(max_array_bytes=4000):
        report = timing.time_on_gpu(program, {})
    assert (report["checked_against"], report["correct"]) == ("unfused", True)
    assert "hlocheck" in report["milliseconds"]


def test_cublas_is_timed_in_the_products_own_type(machine, quick, monkeypatch):
    calls = []
    library = SimpleNamespace(gemmStridedBatchedEx=lambda *args: calls.append(args))
    monkeypatch.setattr(timing, "_cublas", lambda: (library, 5))
    module = hlo("""a = f16[2,3,4] parameter(0)\nb = f16[2,4,6] parameter(1)
        d = dot(a, b), lhs_batch_dims={0}, rhs_batch_dims={0}, lhs_contracting_dims={2}, rhs_contracting_dims={1}""")
    assert timing._cublas_milliseconds(machine(1)[0], module, None) == 0.5
    numbers = [x for x in calls[0] if x < 1 << 16]  # All but the addresses.
    assert numbers == [5, 0, 0, 6, 3, 4, 2, 6, 24, 2, 4, 12, 2, 6, 18, 2, 68, -1]


def test_xla_is_timed_with_its_layouts_and_its_donations():
    pytest.importorskip("jax")
    header = "input_output_alias={ {}: (0, {}) }, entry_computation_layout={(f32[3,5]{0,1})->f32[3,5]{0,1}}"
    module, x = hlo("x = f32[3,5] parameter(0)\nr = negate(x)", header), normal(3, 5)
    stored, args = in_memory_order(module, [x])
    backend = XlaBackend(platform="cpu")
    np.testing.assert_array_equal(backend.run(stored, [args])[0], -x.T)
    assert "input_output_alias" in backend.request(stored, [args])["hlo"]
    assert backend.milliseconds(stored, args, rounds=2, batch=2) > 0


def test_the_script_for_a_gpu_records_each_stage_and_ends_a_slow_one(tmp_path, monkeypatch):
    assert all(Path(ROOT, x).exists() for words in on_a_gpu.stages(tmp_path).values() for x in words if x.startswith("tests/"))  # fmt: skip
    words = {"found": ["-c", "import hlocheck.ir.errors"], "slow": ["-c", "while 1: input"]}
    monkeypatch.setattr(on_a_gpu, "stages", lambda _: words)
    assert on_a_gpu.main([str(tmp_path), "found"]) == 0
    assert on_a_gpu.main([str(tmp_path), "slow", "--seconds", "0.2"]) == 1
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert [stage["status"] for stage in summary.values()] == [0, "timeout"]


@pytest.mark.parametrize("donate", [False, True])
def test_a_steady_run_checks_nothing_again_and_launches_one_graph(machine, monkeypatch, donate):
    program, w = gpu.compile(STEP, machine(1)[0]), normal(3, 5)
    weights, batch = fake_cupy.asarray(w), fake_cupy.asarray(w)
    for step in range(12):
        if step == 8:
            monkeypatch.setattr(arrays, "checked", None)
            monkeypatch.setattr(cuda.CudaDevice, "launch", None)
            before = fake_cupy.Graph.launches
        batch.set(x := normal(3, 5, seed=step))
        old, (weights, product) = weights, program.run(weights, batch, donate=donate)
        np.testing.assert_equal((weights.get(), product.get()), (w + x, w * x))
        np.testing.assert_array_equal(old.get(), w + x if donate else w)
        w = w + x
        del old, product
    assert fake_cupy.Graph.launches - before == 4


def test_a_steady_run_sees_another_array_at_the_same_place(machine):
    program, w = gpu.compile(STEP, machine(1)[0]), normal(3, 5)
    weights, batch = fake_cupy.asarray(w), fake_cupy.asarray(w)
    for _ in range(3):
        program.run(weights, batch)
    watched, place = weakref.ref(batch), batch.data
    del batch
    assert watched() is None
    with pytest.raises(ir.InputError, match="must be f32"):
        program.run(weights, fake_cupy.Array((3, 5), np.int32, place))
    turned = fake_cupy.Array((5, 3), np.float32, place).transpose((1, 0))
    np.testing.assert_array_equal(program.run(weights, turned)[0].get(), w + w.reshape(5, 3).T)
    for _ in range(3):  # An array that is passed twice cannot be given away.
        np.testing.assert_equal(program.run(weights, weights, donate=True)[1].get(), w * w)


def test_a_steady_run_gives_a_donated_result_its_own_layout(machine):
    header = "input_output_alias={ {}: (0, {}) }, entry_computation_layout={(f32[3,5]{1,0})->f32[3,5]{0,1}}"
    program = gpu.compile(hlo("x = f32[3,5] parameter(0)\nr = negate(x)", header), machine(1)[0])
    given = fake_cupy.asarray(normal(3, 5))
    for seed in range(4):
        given.set(x := normal(3, 5, seed=seed))
        result = program.run(given, donate=True)
        np.testing.assert_equal((result.get(), result.data.ptr), (-x, given.data.ptr))
