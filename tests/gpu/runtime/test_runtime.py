"""Running compiled programs: graphs, observers, threads and endurance."""

import gc
import mmap
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import bundled, hlo, normal

from hlocheck import gpu, ir, ref
from hlocheck.gpu.codegen import nvrtc
from hlocheck.gpu.devices import recording
from hlocheck.gpu.runtime.executable import Executable
from hlocheck.gpu.runtime.host import Host
from hlocheck.gpu.runtime.loaded import LoadedExecutable
from hlocheck.gpu.runtime.thunks import Buffer, KernelLaunch, Thunk
from hlocheck.ir.values import flatten

ASCENDING = (
    "{ p = f32[] parameter(0)\nq = f32[] parameter(1)\nl = pred[] compare(p, q), direction=LT }"
)
THREE_LAUNCHES = hlo(
    f"""x = f32[16] parameter(0)
    a = sort(x), dimensions={{0}}, to_apply={ASCENDING}
    b = multiply(a, x)
    c = sort(b), dimensions={{0}}, to_apply={ASCENDING}
    d = subtract(c, x)
    e = sort(d), dimensions={{0}}, to_apply={ASCENDING}"""
)


@pytest.fixture
def replays(monkeypatch):
    graphs, replay = [], recording.Recording.__call__
    monkeypatch.setattr(recording.Recording, "__call__", lambda g: (graphs.append(g), replay(g)))
    return graphs


def test_runs_after_the_first_replay_one_graph(replays):
    program = gpu.compile(THREE_LAUNCHES, gpu.Simulator())
    gc.collect()
    for seed in range(5):
        x = normal(16, seed=seed)
        np.testing.assert_array_equal(program.run(x), ref.run(THREE_LAUNCHES, x))
    assert (len(replays), len(set(replays))) == (4, 1)


def test_a_loops_body_is_replayed_within_one_run(replays):
    case = bundled("models/lstm_scan")
    program = gpu.compile(case.module, gpu.Simulator(), disable="fusion")
    replayed = program.run(*case.device_args[0])
    count = len(replays)
    stepped = program.run(*case.device_args[0], profile=[])
    assert len(replays) == count > 1
    np.testing.assert_equal(replayed, stepped)


def test_a_graph_keeps_no_memory_alive():
    device = gpu.Simulator()
    spans = [device.allocate(4), device.allocate(4)]
    graph = device.capture(lambda queue: queue.copy(*spans))
    spans.pop()
    with pytest.raises(ir.ExecutionError, match="freed"):
        graph()


@pytest.mark.parametrize(
    "name", ["models/lstm_scan", "models/sort_argsort", "collectives/fsdp_step_4"]
)
def test_an_observer_sees_each_fusions_operands_and_result(device, name):
    case, seen = bundled(name), []
    program = gpu.compile(case.module, device)
    program.run_replicated(case.device_args, observe=lambda *step: seen.append(step))
    assert len(seen) > 1
    for op, operands, result in seen:
        expected = ref.run(ir.Module.of(op.attr("calls")), *operands)
        for got, want in zip(flatten(result), flatten(expected), strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-5)


@pytest.fixture
def eager_switching():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.parametrize("executor", ["ref", "gpu"])
@pytest.mark.parametrize("devices", [1, 2])
def test_threads_may_share_an_executor(device, eager_switching, executor, devices):
    text = "x = f32[16] parameter(0)\nr = f32[16] all-reduce(x), to_apply={add f32}"
    module = THREE_LAUNCHES if devices == 1 else hlo(text)
    program = gpu.compile(module, device)

    def arguments(seed):
        return [[normal(16, seed=seed + 100 * n)] for n in range(devices)]

    def run(seed):
        if executor == "ref":
            return ref.run_replicated(module, arguments(seed))
        if devices == 1:
            return [program.run(*arguments(seed)[0])]
        return program.run_replicated(arguments(seed))

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(run, range(24)))
    np.testing.assert_array_equal(
        results, [ref.run_replicated(module, arguments(n)) for n in range(24)]
    )


def test_threads_never_draw_the_same_random_state(device, eager_switching):
    program = gpu.compile(hlo("r = u64[2] rng-get-and-update-state(), delta=1"), device)
    with ThreadPoolExecutor(4) as pool:
        states = list(pool.map(lambda _: int(program.run()[0]), range(200)))
    assert sorted(states) == list(range(200))


def test_nothing_outlives_a_program(device):
    module = ir.parse(str(THREE_LAUNCHES))
    program = gpu.compile(module, device)
    for _ in range(3):
        np.testing.assert_array_equal(program.run(normal(16)), ref.run(module, normal(16)))
    things = [module, module.entry, program, *program._latest.executable.binaries.values()]
    watched = list(map(weakref.ref, things))
    del module, program, things
    for _ in range(3):  # One weak table may hold the keys of the next.
        gc.collect()
    assert [thing() for thing in watched] == [None] * len(watched)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_endurance_benchmark_passes_a_short_run_and_sees_a_leak(device):
    endurance = pytest.importorskip("endurance")
    assert endurance.train(device, 40)
    kept = []
    assert not endurance.stays_flat(device, "leaks", 4, lambda _: kept.append(mapped(16 << 20)))


def mapped(size):
    """Unlike the allocator's, these pages cannot be ones that the process already has."""
    memory = mmap.mmap(-1, size)
    memory.write(bytes(size))
    return memory


SCALE = """extern "C" __global__ void scale(const float* x, float* y, double by, long long start) {
  int i = (blockIdx.z * 2 + blockIdx.y) * 2 + threadIdx.y;
  y[i] = x[i] * by + start;
}"""


def filled_by_hand(device, extra=lambda op: []):
    """Scales the second half of its argument into the middle of a larger allocation."""
    module = hlo("x = f32[16] parameter(0)\nr = f32[8] slice(x), slice={[8:16]}")
    x, whole = Buffer("x", 64, "argument"), Buffer("whole", 64, "result")
    half, y = Buffer("half", 32, home=x, offset=32), Buffer("y", 32, home=whole, offset=16)
    arguments, op = [half, y, np.float64(0.5), np.int64(1 << 33)], module.entry.root
    thunks = [KernelLaunch(op, [half], [y], "scale", (1, 2, 2), (1, 2, 1), arguments), *extra(op)]
    binaries = {"scale": nvrtc.compile_cuda(SCALE, device.arch)}
    executable = Executable(module, *module.entry_shapes, thunks, binaries, [x], [y], {}, 0)
    return LoadedExecutable(executable, device)


def test_any_compiler_can_fill_an_executable(device):
    x = np.arange(16, dtype=np.float32) * 2**20
    np.testing.assert_array_equal(filled_by_hand(device).run([x], Host()), x[8:] / 2 + 2**33)


def test_an_unknown_thunk_is_an_error(device):
    loaded = filled_by_hand(device, lambda op: [Thunk(op, [], [])])
    with pytest.raises(ir.ExecutionError, match=r"cannot run a Thunk here \(%r\)"):
        loaded.run([normal(16)], Host())
    with pytest.raises(ir.ExecutionError, match="cannot run a Thunk"):
        loaded.run_replicated([[normal(16)]] * 2, [Host(0), Host(1)])


def with_kernel(name, body):
    """Three launches in a row, so that later runs replay them. The second is `body`."""
    for target, code in (("fine", "y[0] = x[0];"), (name, body)):
        source = f'extern "C" __global__ void {target}(const int* x, int* y) {{ {code} }}'
        gpu.register_custom_call(target, source, target, lambda op: (1, 1))
    call = '{} = s32[] custom-call({}), custom_call_target="{}"\n'.format
    calls = call("a", "x", "fine") + call("b", "a", name) + call("c", "b", "fine")
    return gpu.compile(hlo(f"x = s32[] parameter(0)\n{calls}"), gpu.Simulator())


def test_a_fault_in_a_replayed_graph_names_its_own_instruction(replays):
    program = with_kernel("fine_until_told", "y[x[0]] = 0;")
    gc.collect()
    program.run(0)
    with pytest.raises(ir.ExecutionError, match=r"\(%b\)") as caught:
        program.run(5)
    assert (caught.value.failure, len(replays)) == ("bounds", 1)


def test_a_gap_in_the_simulator_is_unsupported():
    program = with_kernel("counts_events", 'asm volatile("pmevent 1;"); y[0] = 0;')
    with pytest.raises(ir.UnsupportedError, match=r"pmevent.*\(%b\)"):
        program.run(0)


def test_captured_memory_can_be_freed_while_python_exits(monkeypatch):
    class Memory:
        pass

    addresses, memory = recording._Addresses(), Memory()
    number = addresses.of(memory)
    with monkeypatch.context() as exiting:
        exiting.setattr(recording, "heapq", None)
        del memory
    assert addresses.of(Memory()) == number
