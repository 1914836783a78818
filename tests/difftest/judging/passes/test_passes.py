"""`hlocheck passes`, on folders that are named as XLA names its dumps."""

import gzip
import json
from dataclasses import replace

import pytest
from click.testing import CliRunner

from hlocheck.corpus.runner import BUNDLED
from hlocheck.difftest.cli import main
from hlocheck.difftest.judging.checking import concluded
from hlocheck.difftest.judging.passes.dumps import changing, dumped_modules


def module(body, name="m"):
    return f"HloModule {name}\nENTRY main {{\nx = f32[8] parameter(0)\n{body}\n}}\n"


SUM = module('y = f32[8] add(x, x), metadata={source_file="model.py" source_line=7}')
PRODUCT = module("c = f32[] constant(2)\nb = f32[8] broadcast(c)\ny = f32[8] multiply(x, b)")
SQUARE = module("y = f32[8] multiply(x, x)")


def dump(folder, first, *steps, name="module_0001.jit_f"):
    (folder / f"{name}.before_optimizations.txt").write_text(first)
    for n, (made_by, text) in enumerate(steps):
        (folder / f"{name}.{n:04}.simplification.after_{made_by}.before_next.txt").write_text(text)
    (folder / f"{name}.cpu_after_optimizations.txt").write_text(steps[-1][1] if steps else first)


def passes(*words):
    result = CliRunner().invoke(main, ["passes", *map(str, words)], catch_exceptions=False)
    return result.exit_code, result.output


def found_in(*words):
    result = CliRunner().invoke(main, ["passes", *map(str, words), "--json"])
    return result.exit_code, json.loads(result.stdout)


def test_one_line_names_the_pass_the_instruction_and_the_source(tmp_path):
    dump(tmp_path, SUM, ("cse", SUM), ("algsimp", SQUARE), ("dce", SQUARE))
    status, output = passes(tmp_path)
    assert status == 1 and len(output.splitlines()) == 1
    assert "algsimp first changes the meaning, at %y" in output and "model.py:7" in output


def test_each_module_of_a_folder_has_its_own_verdict(tmp_path):
    dump(tmp_path, SUM, ("algsimp", PRODUCT))
    dump(tmp_path, SUM, ("algsimp", PRODUCT), ("fusion", SQUARE), name="module_0002.jit_g")
    status, rows = found_in(tmp_path)
    assert status == 1
    assert [(x["verdict"], x["pass"]) for x in rows] == [("pass", None), ("fail", "fusion")]
    assert passes(tmp_path, "--module", "jit_f")[0] == 0


def test_files_are_ordered_and_those_that_did_not_change_are_skipped(tmp_path):
    dump(tmp_path, SUM, ("cse", SUM), ("algsimp", PRODUCT))
    last = tmp_path / "module_0001.jit_f.cpu_after_optimizations.txt.gz"
    last.write_bytes(gzip.compress(SUM.encode()))
    (tmp_path / "module_0001.jit_f.cpu_after_optimizations-buffer-assignment.txt").write_text("no")
    (stages,) = dumped_modules(tmp_path).values()
    assert [x.made_by for x in stages] == [None, "cse", "algsimp", None]
    assert [x.file for x in changing(stages)] == [stages[0].file, stages[2].file, last]


def test_a_stage_that_cannot_be_read_passes_only_if_a_later_one_vouches_for_it(tmp_path):
    dump(tmp_path, SUM, ("rewriter", "HloModule cut off {"))
    status, (row,) = found_in(tmp_path)
    assert (status, row["verdict"], row["pass"]) == (3, "inconclusive", "rewriter")
    dump(tmp_path, SUM, ("rewriter", "HloModule cut off {"), ("algsimp", PRODUCT))
    assert passes(tmp_path)[0] == 0
    dump(tmp_path, SUM, ("rewriter", "HloModule cut off {"), ("algsimp", SQUARE))
    assert "algsimp (or rewriter, which could not be judged)" in passes(tmp_path)[1]


def loop(config=""):
    return f"""HloModule m
    body {{ i = s32[] parameter(0)  one = s32[] constant(1)  next = s32[] add(i, one) }}
    going {{ i = s32[] parameter(0)  n = s32[] constant(3)  c = pred[] compare(i, n), direction=LT }}
    ENTRY main {{
      zero = s32[] constant(0)
      loop = s32[] while(zero), condition=going, body=body{config}
    }}"""


@pytest.mark.parametrize(("trips", "verdict"), [(3, "pass"), (2, "fail")])
def test_a_loop_makes_the_trips_that_a_pass_has_counted(tmp_path, trips, verdict):
    counted = loop(f', backend_config={{"known_trip_count":{{"n":"{trips}"}}}}')
    dump(tmp_path, loop(), ("annotator", counted))
    assert found_in(tmp_path)[1][0]["verdict"] == verdict


ADD = "add { a = f32[] parameter(0)  b = f32[] parameter(1)  s = f32[] add(a, b) }"
WHOLE = f"""HloModule m, num_partitions=2
{ADD}
ENTRY main {{
  x = f32[8] parameter(0), sharding={{devices=[2]<=[2]}}
  zero = f32[] constant(0)
  sum = f32[] reduce(x, zero), dimensions={{0}}, to_apply=add, sharding={{replicated}}
}}"""
ALL_REDUCE = (
    "all = f32[] all-reduce(sum), channel_id=1, replica_groups={{0,1}}, "
    "use_global_device_ids=true, to_apply=add"
)


@pytest.mark.parametrize(("last", "made_by"), [(ALL_REDUCE, None), ("", "spmd-partitioning")])
def test_partitioning_is_crossed(tmp_path, last, made_by):
    part = f"""HloModule m, num_partitions=2
    {ADD}
    ENTRY main {{
      x = f32[4] parameter(0), sharding={{devices=[2]<=[2]}}
      zero = f32[] constant(0)
      sum = f32[] reduce(x, zero), dimensions={{0}}, to_apply=add
      {last}
    }}"""
    dump(tmp_path, WHOLE, ("spmd-partitioning", part))
    status, (row,) = found_in(tmp_path)
    assert (status, row["pass"]) == (int(bool(made_by)), made_by)


def test_a_folder_with_no_dump_is_told_how_to_make_one(tmp_path):
    status, output = passes(tmp_path)
    assert status == 2 and "--xla_dump_hlo_pass_re" in output


def test_the_gpu_compiler_dumps_its_own_passes():
    case = BUNDLED / "models/softmax"
    assert passes(f"{case}.hlo", "--inputs", f"{case}.npz", "-b", "gpu")[0] == 0


def test_xla_dumps_a_pass_that_is_wrong():
    if pytest.importorskip("jaxlib").__version__ != "0.10.2":
        pytest.skip("later versions have mended it")
    case = BUNDLED / "xla/dynamic_slice_of_dynamic_slice_clamps_once"
    status, (row,) = found_in(f"{case}.hlo", "-b", "xla")  # Made-up starts pass the ends.
    assert (status, row["pass"]) == (1, "algsimp")


def test_a_later_draw_that_is_clearly_off_prevents_a_pass(tmp_path, monkeypatch):
    def unproved(check):
        """The judge sees the same error, but cannot prove that it is a fault."""
        if not (verdict := concluded(check)).failure:
            return verdict
        outputs = tuple(
            replace(x, verdict="inconclusive", resolution=1e-9) for x in verdict.outputs
        )
        return replace(verdict, verdict="inconclusive", failure=None, outputs=outputs)

    monkeypatch.setattr("hlocheck.difftest.judging.passes.search.concluded", unproved)

    def product(left):
        return f"""HloModule m\nENTRY main {{
        a = f32[8,4096] parameter(0)\nb = f32[4096,8] parameter(1)\n{left}
        d = f32[8,8] dot(left, b), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}} }}"""

    sloppy = """half = f16[8,4096] convert(a)\nrounded = f32[8,4096] convert(half)
        size = f32[8,4096] abs(a)\nlow = f32[] constant(10)\nhigh = f32[] constant(1e4)
        inside = f32[8,4096] clamp(low, size, high)
        large = pred[8,4096] compare(size, inside), direction=EQ
        left = f32[8,4096] select(large, rounded, a)"""
    later = sloppy.replace("abs(a)", "abs(same)").replace(
        "half = ", "same = f32[8,4096] copy(a)\nhalf = "
    )
    first = product("left = f32[8,4096] copy(a)")
    dump(tmp_path, first, ("narrower", product(sloppy)), ("copier", product(later)))
    (row,) = found_in(tmp_path)[1]
    assert (row["verdict"], row["pass"]) == ("inconclusive", "narrower")
