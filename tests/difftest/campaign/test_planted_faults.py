"""The harness must find faults planted in the compiler, and shrink them."""

import runpy
import shlex
from pathlib import Path

import pytest
from campaign_faults import first_finding
from click.testing import CliRunner

from hlocheck import gpu
from hlocheck.difftest import campaign
from hlocheck.difftest.cli import main
from hlocheck.gpu.codegen import nvrtc
from hlocheck.gpu.codegen.elements import EMITTERS
from hlocheck.gpu.emit import reduction
from hlocheck.gpu.lower import collective
from hlocheck.gpu.passes import ragged


def edit_cuda(patch, old, new):
    compile_cuda = nvrtc.compile_cuda
    patch.setattr(
        nvrtc, "compile_cuda", lambda source, *rest: compile_cuda(source.replace(old, new), *rest)
    )


def wrong_index(patch):
    def transpose_by_the_inverse(e, op, index):
        order, dims = op.attr("dimensions"), op.operands[0].shape.dims
        return e.at(op.operands[0], tuple(index[a] % n for a, n in zip(order, dims, strict=True)))

    patch.setitem(EMITTERS, "transpose", transpose_by_the_inverse)


def missing_barrier(patch):
    edit_cuda(patch, "__syncthreads();", "")


def wrong_identity(patch):
    identity = reduction.identity
    patch.setattr(reduction, "identity", lambda op, t: 0 if op == "minimum" else identity(op, t))


def missing_flag_wait(patch):
    edit_cuda(patch, "while (s32(load_acquire(flag) - epoch) < 0", "while (false")


def sorted_replica_group(patch):
    groups = collective.device_groups
    patch.setattr(
        collective,
        "device_groups",
        lambda op, ids, topology: groups(
            op, list(map(sorted, ids)) if op.attr("replica_groups") else ids, topology
        ),
    )


def wrong_offset_correction(patch):
    offsets = ragged.host_offsets
    patch.setattr(ragged, "host_offsets", lambda b, dims, rows: offsets(b, dims, rows - 1))


# The opcodes are narrowed to keep the search short, but none is ever the only one.
@pytest.mark.parametrize(
    ("plant", "failure", "devices", "ops"),
    [
        (wrong_index, "wrong result", 1, "transpose add reshape reduce"),
        (missing_barrier, "race", 1, "dot reduce multiply"),
        (wrong_identity, "wrong result", 1, "reduce abs"),
        (missing_flag_wait, "race", 2, "all-reduce add"),
        (sorted_replica_group, "wrong result", 4, "all-gather all-to-all add"),
        (wrong_offset_correction, "wrong result", 4, "ragged-all-to-all add"),
    ],
)
def test_a_planted_fault_is_found_shrunk_and_replayed(
    monkeypatch, tmp_path, plant, failure, devices, ops
):
    settings = campaign.Settings(
        devices=(devices,),
        ops=tuple(ops.split()),
        options={"device": "simulator"},
        folder=tmp_path,
        shrink_seconds=600,
    )
    with monkeypatch.context() as patch:
        plant(patch)
        finding = first_finding(settings, 400)
        assert finding.failure == failure
        assert finding.instructions <= 12  # The least for a reduction of two arrays at once.
        replay = shlex.split(finding.replay)[1:]
        assert CliRunner().invoke(main, replay).exit_code == 1
    assert CliRunner().invoke(main, replay).exit_code in (0, 3)


def test_every_fault_of_the_benchmark_can_still_be_planted():
    script = Path(__file__).parents[3] / "benchmarks/planted/faults.py"
    faults = runpy.run_path(str(script))["load_faults"]()
    assert len({fault.name for fault in faults}) == len(faults) >= 40
    for fault in faults:
        text = fault.planted_in((Path(gpu.__file__).parent / fault.file).read_text("utf-8"))
        if fault.file.endswith(".py"):
            compile(text, fault.file, "exec")
