import json
from importlib.util import find_spec

import models
import numpy as np
import pytest
from click.testing import CliRunner

from hlocheck import difftest, gpu
from hlocheck.difftest.bench import sass, timing
from hlocheck.difftest.bench.workloads import bundled_names, load_workload
from hlocheck.difftest.cli import main
from hlocheck.difftest.inputs.arguments import make_inputs
from tests.gpu.devices.test_cuda_device import machine  # noqa: F401 - a fixture


def bench(*words):
    return CliRunner().invoke(main, ["bench", *map(str, words)])


def test_no_plan_is_behind_xlas():
    report = json.loads(bench("--no-simulate", "--json", "-O", "device=simulator").stdout)
    rows = {row["name"]: row for row in report["workloads"] if row["xla"]}
    assert len(rows) == 13
    for name, row in rows.items():
        assert row["launches"] <= row["xla"]["launches"], name
        assert row["bytes_accessed"] <= row["xla"]["bytes_accessed"], name
        assert row["temp_bytes"] <= 1.5 * row["xla"]["temp_bytes"] + 1024, name
        assert row["spill_bytes"] == 0, name
    assert rows["attention_bf16"]["temp_bytes"] == 0
    step = rows["gpt2_block_train_step"]
    assert step["bytes_accessed"] <= 0.4 * step["xla"]["bytes_accessed"]
    assert step["temp_bytes"] <= 0.5 * step["xla"]["temp_bytes"]
    assert report["bytes_over_xla"] <= 0.65
    assert report["time_over_xla"] is None


@pytest.mark.parametrize("name", bundled_names())
def test_every_workload_can_be_made_small(name):
    workload = load_workload(name)
    sizes = [
        sum(p.shape.nbytes for p in workload.resized(sizes).entry.parameters)
        for sizes in workload.reduced.values()
    ]
    assert len(sizes) == 2
    assert max(sizes) < 2 << 20


def test_a_module_that_is_too_much_work_to_simulate_still_has_its_plan(tmp_path):
    (tmp_path / "m.hlo").write_text(str(models.matmul("f32", 64, 64, 64)))
    words = "--json", "--no-kernels", "--max-simulated-work", 1000, "-O", "device=simulator"
    (row,) = json.loads(bench(tmp_path / "m.hlo", *words).stdout)["workloads"]
    assert (row["launches"], row["simulated"]) == (1, {})


def small(size):
    return min(size, 2) if size <= 16 else 4 if size == 32 else 24 if size <= 256 else 37


@pytest.mark.parametrize("family", ["attention", "layer_norm", "loss", "matmul"])
def test_other_spellings_are_right_at_small_sizes(family, device):
    pytest.importorskip("jax")
    import spellings

    for name in (name for name in spellings.WORKLOADS if name.startswith(family)):
        module = spellings.lowered(name, small)
        verdict = difftest.check(module, *make_inputs(module)[0], device=device)
        assert verdict, f"{name}: {verdict}"


def test_a_users_module_is_counted_at_smaller_sizes(tmp_path):
    (tmp_path / "m.hlo").write_text(str(models.softmax(4096, 4096 + 32)))
    output = bench(
        tmp_path / "m.hlo", "--no-kernels", "--resize", "4096=8,4128=64", "-O", "device=simulator"
    ).stdout
    assert "100.0%" in output
    assert "No time was measured" in output


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["nothing"], "neither a file nor a bundled workload"),
        (["softmax_f32", "--resize", "8192"], "OLD=NEW"),
        (["transpose_f32", "--xla-plans", __file__], "does not hold XLA:GPU's plans"),
    ],
)
def test_bad_input_is_named(words, message):
    result = bench(*words)
    assert result.exit_code == 2
    assert message in result.output


def test_errors_are_relative_and_nothing_hides_behind_a_nan():
    x = np.float32([3, 4, np.nan])
    assert timing.worst_error((x + np.float32([0.5, 0, 0]),), (x,)) == pytest.approx(0.1)
    assert timing.worst_error(np.float32([3, np.nan, np.nan]), x) == 1


def test_on_a_gpu_results_are_checked_and_then_timed(machine, monkeypatch, tmp_path):  # noqa: F811
    device, _ = machine(1)
    monkeypatch.setattr(gpu, "get_device", lambda _: device)
    monkeypatch.setattr(timing, "_ROUNDS", 1)
    monkeypatch.setattr(timing, "_BATCH", 2)
    (tmp_path / "m.hlo").write_text(str(models.softmax(4, 40)))
    (row,) = json.loads(bench(tmp_path / "m.hlo", "--json").stdout)["workloads"]
    # The stand-in's events are always half a millisecond apart, and XLA finds no GPU.
    assert row["milliseconds"] == dict.fromkeys(["hlocheck", "unfused", "copy"], 0.25)
    assert list(row["skipped"]) == ["xla"]
    monkeypatch.setattr(timing.ref, "run", lambda _, x: x)
    result = bench(tmp_path / "m.hlo")
    assert result.exit_code == 1
    assert "WRONG" in result.stdout


def test_an_inner_loop_is_neither_a_wait_nor_a_way_back_from_a_slow_path():
    def code(count, last="NOP"):
        return "        /*0010*/ FADD R0, R0, R1 ;\n" * (count - 1) + f"        /*0020*/ {last} ;\n"

    def back(label):
        return f"@P0 BRA `(.L_x_{label})"

    inner = f".L_x_1:\n{code(4)}.L_x_2:\n{code(2, back(2))}{code(14, back(1))}"
    listing = f".L_x_0:\n{code(9)}{inner}{code(30, back(0))}.L_x_3:\n{code(50, 'EXIT')}"
    assert sass.inner_loop(listing + code(40, back(3))) == 20
    assert sass.inner_loop(code(30, "EXIT")) == 0


def test_kernels_are_set_beside_xlas_or_the_reason_is_given(tmp_path):
    (tmp_path / "m.hlo").write_text(str(models.softmax(16, 1024)))
    report = json.loads(bench(tmp_path / "m.hlo", "--json", "-O", "device=simulator").stdout)
    (row,) = report["workloads"]
    tools = pytest.importorskip("cuda.pathfinder").find_nvidia_binary_utility
    if not (tools("nvdisasm") and find_spec("jax_plugins") and find_spec("jax_plugins.xla_cuda12")):
        assert "extra" in row["not_compared"]
        return
    (ours,), theirs = row["sass"]["hlocheck"], row["sass"]["xla"]
    assert ours["registers"] == row["max_registers"]
    assert all(k["instructions"] > 20 and 0 < k["occupancy"] <= 1 for k in (ours, *theirs))
    counts = row["simulated"]["whole"]
    assert counts["global_sectors"] == 2 * 16 * 1024 * 4 // 32 <= counts["xla"]["global_sectors"]
    assert report["instructions_over_xla"] == pytest.approx(
        counts["thread_instructions"] / counts["xla"]["thread_instructions"]
    )
