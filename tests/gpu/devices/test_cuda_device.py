"""The CuPy device, run without a GPU against a stand-in that checks its calls."""

import re
from importlib.resources import files

import numpy as np
import pytest
from support import bundled, hlo, normal

from hlocheck import difftest, gpu, ir, ref
from hlocheck.gpu.codegen import nvrtc
from hlocheck.gpu.devices import cuda, nccl, tensor_maps
from hlocheck.gpu.devices.base import OutOfMemoryError, Span
from tests.gpu.runtime.test_runtime import THREE_LAUNCHES
from tests.gpu.sim.test_simulator import launch
from tests.gpu.sim.test_tensor_cores import DYNAMIC

fake_cupy = pytest.importorskip("fake_cupy", reason="needs CuPy installed", exc_type=ImportError)


@pytest.fixture
def machine(monkeypatch):
    compile_for, log = nvrtc._compile_for, []

    def remembering(*args):
        ptx, cubin, report = compile_for(*args)
        fake_cupy.PTX_BY_CUBIN[cubin] = ptx
        return ptx, cubin, report

    def with_gpus(count, archs=None, has_headers=True):
        vars(fake_cupy.MACHINE).update(archs=archs or [90] * count, has_headers=has_headers)
        return cuda.CudaDevice(), log

    monkeypatch.setattr(cuda, "_cupy", fake_cupy.make_cupy)
    monkeypatch.setattr(nvrtc, "_compile_for", remembering)
    monkeypatch.setattr(nccl, "library", lambda: fake_cupy.make_nccl(log))
    monkeypatch.setattr(tensor_maps, "library", fake_cupy.make_driver)
    yield with_gpus
    fake_cupy.NULL_STREAM.use().synchronize()


def test_a_call_that_cupy_would_refuse_is_refused():
    with pytest.raises(TypeError, match="filename"):
        fake_cupy.RawModule(filename="x")


@pytest.mark.parametrize(
    "name",
    [
        "models/lstm_scan",
        "models/sort_argsort",
        "collectives/fsdp_step_4",
        "collectives/ragged_all_to_all_4",
        "opcodes/all_gather_unsorted_group",
    ],
)
def test_programs_run_with_replicas_sharing_one_gpu(machine, name):
    case, (device, log) = bundled(name), machine(1)
    verdict = difftest.check_replicated(case.module, case.device_args, device=device)
    assert (verdict.verdict, verdict.device, log) == ("pass", "Fake GPU", []), str(verdict)


@pytest.mark.parametrize("donate", [False, True])
def test_gpu_arrays_stay_on_the_gpu_and_may_be_donated(machine, donate):
    module = hlo("x = f32[3,5] parameter(0)\nr = negate(x)", "input_output_alias={ {}: (0, {}) }")
    x, rows = fake_cupy.asarray(normal(3, 5)), []
    result = gpu.compile(module, machine(1)[0]).run(x, donate=donate, profile=rows)
    np.testing.assert_array_equal(result.get(), -normal(3, 5))
    np.testing.assert_array_equal(x.get(), normal(3, 5) * (-1 if donate else 1))
    assert (result.data.ptr == x.data.ptr, rows[0]["milliseconds"]) == (donate, 0.5)


def test_nccl_gets_each_argument_in_its_place_and_counts_past_32_bits(machine):
    device, log = machine(2)
    cluster, size = device.cluster(2), 1 << 34
    peers, base = cluster.communicators((1, 0))[0], device.allocate(1).memory
    source, target = Span(base, 0, size), Span(base, size, size)
    peers.all_reduce(source, target, ir.element_type("bf16"), "multiply")
    peers.reduce_scatter(source, target.part(0, size // 2), ir.element_type("s32"), "add")
    peers.all_gather(source, target)
    peers.broadcast(source, target, 1)
    with peers.group():
        peers.send(source, 1)
        peers.recv(target, 1)
    peers.abort()
    calls = dict(log)
    assert (
        list(calls)[1:]
        == "allReduce reduceScatter allGather broadcast groupStart send recv groupEnd abort".split()
    )
    expected = {
        "sendbuf": base.ptr,
        "recvbuf": base.ptr + size,
        "count": size // 2,
        "datatype": 9,
        "op": 1,
        "stream": 77,
    }
    assert expected.items() < calls["allReduce"].items()
    assert (calls["reduceScatter"]["recvcount"], calls["allGather"]["count"]) == (size // 8, size)
    assert (calls["broadcast"]["root"], calls["send"]["peer"], calls["recv"]["count"]) == (
        1,
        1,
        size,
    )
    assert (cluster.peer_access, cluster.nccl_version) == (True, 22700)


def test_the_constants_are_those_of_nccls_header():
    pytest.importorskip("nvidia.nccl")
    values = dict(
        re.findall(
            r"nccl(\w+)\s*= (\d+)", files("nvidia.nccl").joinpath("include/nccl.h").read_text()
        )
    )
    spelled = {"s": "Int", "u": "Uint", "f": "Float", "bf": "Bfloat"}
    for name, number in nccl.DATA_TYPES.items():
        assert int(values[re.sub(r"[a-z]+", lambda m: spelled[m[0]], name)]) == number
    assert [int(values[name]) for name in ("Sum", "Prod", "Max", "Min")] == list(
        nccl.REDUCTIONS.values()
    )


def test_a_program_is_replayed_from_a_graph_with_new_arguments(machine):
    program, before = gpu.compile(THREE_LAUNCHES, machine(1)[0]), fake_cupy.Graph.launches
    for seed in range(6):
        x = normal(16, seed=seed)
        result = program.run(fake_cupy.asarray(x)).get()
        np.testing.assert_array_equal(result, ref.run(THREE_LAUNCHES, x))
    assert fake_cupy.Graph.launches - before == 5


def test_a_kernel_opts_in_to_large_shared_memory(machine):
    result = launch(machine(1)[0], DYNAMIC, 64, shared_bytes=64 * 1600)
    assert result.tolist() == [n ^ 33 for n in range(64)]


@pytest.mark.parametrize("blocks", [0, 1 << 32])
def test_a_grid_that_cupy_would_change_is_refused(machine, blocks):
    with pytest.raises(ir.ExecutionError, match="cannot be launched"):
        launch(machine(1)[0], "out[i] = 0;", 32, blocks=blocks)


def test_cuda_malloc_running_out_is_a_memory_error(machine):
    def refuse(size):
        raise device.cupy.cuda.runtime.CUDARuntimeError(2)

    device = machine(1)[0]
    device.cupy.cuda.Memory = refuse
    with pytest.raises(OutOfMemoryError):
        device.allocate(1, symmetric=True)
