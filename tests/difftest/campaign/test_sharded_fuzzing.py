"""Sharded modules: making them, judging every device, reducing them and blaming the partitioner."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pytest
from campaign_faults import first_finding
from click.testing import CliRunner
from hypothesis import given, settings
from support import bundled, hlo

from hlocheck import difftest, ir, ref
from hlocheck.difftest import campaign
from hlocheck.difftest.backends import ReferenceBackend, get_backend
from hlocheck.difftest.backends.partitioning import own_invalid_ops_as_crashes, require_partitioned
from hlocheck.difftest.cli import main
from hlocheck.difftest.evidence.policy import BOUNDS
from hlocheck.difftest.findings.causes import Instance
from hlocheck.difftest.generate.choices import SeededChoices
from hlocheck.difftest.generate.sharded import draw_sharded
from hlocheck.difftest.generate.swarm import Scope
from hlocheck.difftest.judging import judge
from hlocheck.difftest.reducer.search import shrink
from hlocheck.difftest.reducer.sharding_edits import has_whole_regions
from hlocheck.difftest.transform.runs import Run
from hlocheck.difftest.transform.shardings import unsharded
from hlocheck.gpu.spmd import partitioned
from hlocheck.gpu.spmd.exchange import Exchange
from hlocheck.ir.devices import is_sharded
from hlocheck.ir.manual import (
    SHARDY_BODY,
    TO_GLOBAL,
    TO_LOCAL,
    has_manual_region,
    shardy_meshes,
    stated_shardings,
)

HALVES = "{devices=[2,2]<=[4] last_tile_dim_replicate}"
NEGATED = f"x = s32[4] parameter(0), sharding={HALVES}\ny = negate(x), sharding={HALVES}"
X = np.arange(1, 5, dtype=np.int32)


@dataclass
class Partitioner(ReferenceBackend):
    """Ours, with the reference to run what it writes."""

    wrong_device: int | None = None

    def run_copies(self, module, args):
        found = partitioned(module)
        ir.verify(found.local)
        tiles = ref.run_replicated(found.local, found.tiles(args))
        tiles = [x + 1 if n == self.wrong_device else x for n, x in enumerate(tiles)]
        return [found.joined(tiles, n) for n in range(found.copies)]


def kinds_in(module):
    yield "shardy" if shardy_meshes(module) else "gspmd"
    yield from ["region"] * has_manual_region(module)
    for op in module.entry.walk():
        for shape, sharding in zip(op.shape.leaves(), stated_shardings(module, op), strict=True):
            splits = list(zip(shape.dims, sharding.tiles if sharding else (), strict=False))
            present = splits and {
                "argument": op in module.entry.parameters,
                "in a callee": op not in module.entry.instructions,
                "partly replicated": sharding.trailing,
                "permuted": list(sharding.devices) != sorted(sharding.devices),
                "uneven": any(size % parts for size, parts in splits),
                "none on a device": any(size < parts for size, parts in splits),
                "two dimensions": sum(parts > 1 for _, parts in splits) > 1,
            }
            yield from (kind for kind in present or () if present[kind])


def test_a_module_for_shardy_has_no_sharding_that_would_turn_it_off():
    scope = Scope(4, ops=("custom-call", "call"), max_elements=16)
    modules = [draw_sharded(SeededChoices(n), scope).module for n in range(240)]
    regions = [module for module in modules if shardy_meshes(module) and has_manual_region(module)]
    assert regions and not any(op.shardings for module in regions for op in module.entry.walk())


def test_generated_modules_have_every_kind_of_sharding_and_are_partitioned_rightly():
    kinds = Counter()
    for n in range(48):
        made = draw_sharded(SeededChoices(n), Scope((4, 8, 6)[n % 3], max_elements=256))
        module = ir.parse(str(made.module))
        ir.verify(module)
        assert is_sharded(module)
        assert has_whole_regions(module)
        verdict = judge(module, made.device_args, Partitioner(), BOUNDS).verdict
        assert verdict.verdict == "inconclusive", f"{verdict}\n{module}"
        kinds.update(kinds_in(module))
    assert len(kinds) == 10, kinds


@settings(max_examples=10)
@given(difftest.modules(sharded=True, devices=6, max_elements=64))
def test_the_strategy_gives_global_arguments(example):
    assert is_sharded(example.module)
    assert example.module.num_partitions == 6
    ref.run(example.module, *example.args)


@pytest.mark.parametrize("device", range(4))
def test_a_wrong_part_fails_on_any_device_and_the_partitioner_is_blamed(device):
    module = hlo(NEGATED, "num_partitions=4")
    verdict = difftest.check(module, X, backend=Partitioner(wrong_device=device))
    assert (verdict.failure, verdict.only_sharded) == ("wrong result", True)
    assert f"in copy {device % 2}" in str(verdict)
    assert "disagree" in verdict.message


def test_the_partitioner_is_not_blamed_for_what_is_wrong_without_it():
    class Wrong(ReferenceBackend):
        def run(self, module, device_args):
            return [X]

    verdict = difftest.check(hlo(NEGATED, "num_partitions=4"), X, backend=Wrong())
    assert (verdict.failure, verdict.only_sharded) == ("wrong result", False)


def test_a_region_whose_copies_differ_has_no_one_meaning():
    text = """x = s32[4] parameter(0), sharding={devices=[2]0,1}
        a = s32[2] custom-call(x), custom_call_target="SPMDFullToShardShape", sharding={manual}
        y = s32[2] custom-call(a), custom_call_target="SPMDShardToFullShape", sharding={replicated}"""
    verdict = difftest.check(hlo(text, "num_partitions=2"), X, backend=Partitioner())
    assert verdict.verdict == "inconclusive"
    assert "manual region" in verdict.message


def test_a_part_of_a_narrow_product_may_be_rounded():
    text = """x = f16[3] parameter(0), sharding={devices=[2]0,1}\none = f16[] constant(1)
        y = reduce(x, one), dimensions={0}, to_apply={multiply f16}"""
    x = np.full(3, -0.3083, np.float16)
    assert (
        judge(hlo(text, "num_partitions=2"), [[x]], Partitioner(), BOUNDS).verdict.verdict != "fail"
    )


@pytest.mark.parametrize("name", ["xla", "gpu"])
def test_a_backend_gives_each_replica_and_takes_tiles_that_do_not_divide(name):
    if name == "xla":
        pytest.importorskip("jaxlib")
    module = hlo(NEGATED.replace("s32[4]", "s32[3]"), "num_partitions=4")
    copies = get_backend(name).run_copies(module, [X[:3]])
    assert [x.tolist() for x in copies] == [[-1, -2, -3]] * 2


def test_a_compiler_that_ignores_the_shardings_gets_no_pass():
    module = hlo(NEGATED, "num_partitions=4")
    require_partitioned(module, [(2,)])
    for taken in (None, [(4,)]):
        with pytest.raises(ir.UnsupportedError, match="did not partition"):
            require_partitioned(module, taken)
    assert "not partitioned" in difftest.check(module, X, partition=False).message


@pytest.mark.parametrize(
    ("said", "is_refused_whole", "raised"),
    [
        ("INVALID_ARGUMENT: a slice is too large", False, ir.ExecutionError),
        ("INVALID_ARGUMENT: a slice is too large", True, ir.UnsupportedError),
        ("INVALID_ARGUMENT: Invalid sharding for an instruction", False, ir.UnsupportedError),
        ("UNIMPLEMENTED: such a reducer", False, ir.UnsupportedError),
    ],
)
def test_an_invalid_op_that_the_partitioner_wrote_is_a_crash(said, is_refused_whole, raised):
    def run(module):
        if is_refused_whole or is_sharded(module):
            raise ir.UnsupportedError(said)

    module = hlo(NEGATED, "num_partitions=4")
    with pytest.raises(raised), own_invalid_ops_as_crashes(module, run):
        run(module)


def _shardy(spec, is_argument=False):
    text = f"#sdy.sharding<{spec}>" if is_argument else f"#sdy.sharding_per_value<[<{spec}>]>"
    return 'frontend_attributes={xla.sdy.sharding="' + text.replace('"', '\\"') + '"}'


@pytest.mark.parametrize(
    ("header", "first", "second"),
    [
        ("", "sharding={devices=[2,4]7,2,1,0,3,4,6,5}", "sharding={devices=[8,1]<=[8]}"),
        (
            ', frontend_attributes={xla.sdy.meshes={mesh = #sdy.mesh<["x"=2, "y"=4], '
            "device_ids=[7,2,1,0,3,4,6,5]>}}",
            _shardy('@mesh, [{"x"}, {"y"}]', is_argument=True),
            _shardy('@mesh, [{"y", ?}, {}]'),
        ),
    ],
    ids=["gspmd", "shardy"],
)
def test_the_reducer_leaves_two_devices_and_the_one_split_that_matters(
    monkeypatch, header, first, second
):
    monkeypatch.setattr(Exchange, "masked", lambda _, x, *rest: x)
    text = f"""x = s32[6,7] parameter(0), {first}\nn = not(x)\nzero = s32[] constant(0)
        r = s32[6] reduce(n, zero), dimensions={{1}}, to_apply={{add s32}}
        b = s32[6,2] broadcast(r), dimensions={{0}}
        y = s32[6,2] custom-call(b), custom_call_target="Sharding", {second}"""
    run = Run(hlo(text, f"num_partitions=8{header}"), [[np.ones((6, 7), np.int32)]])
    small = shrink(
        run, lambda r: bool(judge(r.module, r.device_args, Partitioner(), BOUNDS).verdict.failure)
    )
    stated = [s for op in small.module.entry.walk() for s in stated_shardings(small.module, op)]
    assert [(s.tiles, s.devices) for s in stated if s] == [((1, 2), (0, 1))]
    assert small.module.num_partitions == 2


def has_all_reduce(run):
    return any(op.opcode == "all-reduce" for op in run.module.entry.walk())


@pytest.mark.parametrize("spelling", ["gspmd", "shardy"])
def test_the_reducer_does_not_cut_into_a_manual_region(spelling):
    case = bundled(f"sharded/shard_map_{spelling}")
    run = Run(case.module, case.device_args)
    small = shrink(run, lambda r: has_all_reduce(r) and len(r.device_args) == 1).module
    targets = {op.attr("custom_call_target") for op in small.entry.instructions}
    assert targets & set(TO_LOCAL) and targets & set(TO_GLOBAL)
    assert (f"to_apply=%{SHARDY_BODY}" in str(small)) == (spelling == "shardy")
    assert small.entry.parameters[0].name == "p0"


@pytest.mark.parametrize("spelling", ["gspmd", "shardy"])
def test_a_fault_within_a_region_is_reduced_to_a_per_device_program(spelling):
    case = bundled(f"sharded/shard_map_{spelling}")
    small = shrink(Run(case.module, case.device_args), has_all_reduce)
    assert [op.opcode for op in small.module.entry.instructions] == ["parameter", "all-reduce"]
    assert len(ref.run_replicated(small.module, small.device_args)) == 2


def test_a_refused_module_whose_only_shardings_are_a_region_is_not_run_again():
    module = unsharded(bundled("sharded/shard_map_shardy").module)
    with pytest.raises(ir.UnsupportedError), own_invalid_ops_as_crashes(module, pytest.fail):
        raise ir.UnsupportedError("INVALID_ARGUMENT: a slice is too large")


def test_a_campaign_finds_a_fault_of_the_partitioner_and_replays_it(monkeypatch, tmp_path):
    chosen = campaign.Settings(
        devices=(2,), ops=("iota", "add"), sharded=True, folder=tmp_path, shrink_seconds=0
    )
    monkeypatch.setattr(Exchange, "offset", lambda self, *_: self.b.constant(0, "s64"))
    finding = first_finding(chosen, 60)
    assert "only the sharded form is wrong" in finding.message
    assert "custom-call" not in Instance.of(finding).signature.facts
    assert CliRunner().invoke(main, finding.replay.split()[1:]).exit_code == 1


@pytest.mark.parametrize(
    ("words", "complaint"),
    [([], "at least 2 devices"), (["--devices", "2", "-b", "ref"], "does not partition")],
)
def test_fuzz_refuses_what_cannot_be_sharded(tmp_path, words, complaint):
    result = CliRunner().invoke(main, ["fuzz", "--sharded", "--out", str(tmp_path), *words])
    assert result.exit_code == 2
    assert complaint in result.output
