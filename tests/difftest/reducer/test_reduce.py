"""`hlocheck reduce` and the scripts that it writes."""

import json
import random
import shlex
import subprocess
import sys

import numpy as np
import pytest
import reduction
from click.testing import CliRunner
from support import bundled, hlo, normal

from hlocheck import corpus, difftest, ir, ref
from hlocheck.difftest import backends
from hlocheck.difftest.cli import main
from hlocheck.difftest.findings.reproducer import standalone_script
from hlocheck.difftest.reducer.predicates import reduce_failure
from hlocheck.difftest.reducer.search import shrink
from hlocheck.difftest.transform.resize import resized
from hlocheck.difftest.transform.runs import Run
from hlocheck.ir.rewrite import rewrite_module
from tests.difftest.backends.test_backends import wrong_here


def opcodes(module):
    return [op.opcode for op in module.entry.walk() if op.opcode not in ("parameter", "constant")]


def hlocheck(*words):
    result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    return result.exit_code, result.stdout, result.stderr


@pytest.fixture
def register(monkeypatch):
    """A backend `faulty`, which runs each instruction through a rewrite."""

    def register(rewrite):
        class Faulty(backends.ReferenceBackend):
            def run(self, module, device_args):
                return super().run(rewrite_module(module, rewrite), device_args)

        monkeypatch.setitem(backends._BUILT_IN, "faulty", Faulty)

    return register


def off_by_one(b, op):
    return b.op("add", b.adopt(op), b.full(1, op.shape))


def reduced(case):
    verdict = difftest.check_replicated(case.module, case.device_args, "faulty", repeat=20)
    assert verdict.verdict == "fail"
    return reduce_failure(Run(case.module, case.device_args), "faulty", verdict)


def test_a_fault_in_a_loop_of_a_model_comes_out_as_one_instruction(register):
    register(lambda b, op: off_by_one(b, op) if op.opcode == "tanh" else None)
    run = reduced(bundled("models/lstm_scan"))
    assert opcodes(run.module) == ["tanh"] and run.module.entry.root.shape.size == 1


def test_a_flaky_fault_is_reduced_too(register):
    source = random.Random(0)
    register(
        lambda b, op: (
            off_by_one(b, op) if op.opcode == "exponential" and source.random() < 0.3 else None
        )
    )
    assert opcodes(reduced(bundled("models/causal_attention")).module) == ["exponential"]


def test_it_keeps_to_the_same_crash(register):
    def crash(_, op):
        if op.opcode in ("negate", "abs"):
            raise RuntimeError(f"cannot lower {op.opcode} at %{op.name}")

    register(crash)
    module = hlo("x = f32[8] parameter(0)\nr = negate(tanh(abs(x)))")
    assert opcodes(reduced(corpus.Case(module, [[normal(8)]])).module) == ["abs"]


def test_collectives_go_down_to_two_devices(register):
    register(lambda b, op: op.operands[0] if op.opcode == "all-reduce" else None)
    run = reduced(bundled("collectives/pmap_normalize_8"))
    assert (len(run.device_args), opcodes(run.module)) == (2, ["add", "all-reduce"])


def test_one_fault_comes_out_in_one_spelling(register):
    def reads_constant_starts_as_zero(b, op):
        if op.opcode in ("gather", "dynamic-slice") and op.operands[1].opcode != "parameter":
            return b.copy(op, [op.operands[0], b.full(0, op.operands[1].shape)])
        return None

    register(reads_constant_starts_as_zero)
    module = hlo("""x = f32[8] parameter(0)
        a = s32[1] constant({5})
        b = s32[1] constant({2})
        i = subtract(a, b)
        r = gather(x, i), slice_sizes={2}, offset_dims={0}, collapsed_slice_dims={}, start_index_map={0}, index_vector_dim=0""")
    run = reduced(corpus.Case(module, [[normal(8)]], None))
    assert opcodes(run.module) == ["dynamic-slice"]


def test_a_fault_in_a_scan_comes_out_of_it(register):
    register(lambda b, op: op.operands[0] if op.opcode == "negate" else None)
    module = hlo("""x = f32[3,2] parameter(0)
        r = f32[3,2] scan(x), dimensions={0}, num_carries=0, to_apply={ row = f32[2] parameter(0)\ny = negate(row) }""")
    assert opcodes(reduced(corpus.Case(module, [[normal(3, 2)]], None)).module) == ["negate"]


def test_a_smaller_array_keeps_its_dynamic_dimension():
    module = hlo("""x = f32[6,5] parameter(0)\nn = s32[] parameter(1)
        d = f32[<=6,5] set-dimension-size(x, n), dimensions={0}
        r = f32[5,<=6] transpose(d), dimensions={1,0}""")
    assert str(resized(module, 6, 2).entry.root.shape) == "f32[5,<=2]"


def test_a_loop_that_is_needed_loses_what_it_carries():
    def has_a_tanh_in_a_loop(run):
        ref.run(run.module, *run.device_args[0])
        loops = [op for op in run.module.entry.walk() if op.opcode == "while"]
        return any(op.opcode == "tanh" for loop in loops for op in loop.attr("body").walk())

    case = bundled("models/lstm_scan")
    run = shrink(Run(case.module, case.device_args), has_a_tanh_in_a_loop)
    assert has_a_tanh_in_a_loop(run) and run.operations <= 14, str(run.module)


def test_a_branch_that_is_needed_loses_the_ops_that_change_shapes():
    def has_a_tanh_in_a_branch(run):
        ref.run(run.module, *run.device_args[0])
        choices = [op for op in run.module.entry.walk() if op.opcode == "conditional"]
        return any(op.opcode == "tanh" for c in choices for arm in c.branches for op in arm.walk())

    module = ir.parse("""HloModule m
        arm {
          x = f32[2,3] parameter(0)
          t = f32[3,2] transpose(x), dimensions={1,0}
          r = f32[6] reshape(t)
          h = f32[6] tanh(r)
          ROOT s = f32[4] slice(h), slice={[1:5]}
        }
        other {
          x = f32[2,3] parameter(0)
          r = f32[6] reshape(x)
          ROOT s = f32[4] slice(r), slice={[0:4]}
        }
        ENTRY e {
          p = pred[] parameter(0)
          x = f32[2,3] parameter(1)
          ROOT c = f32[4] conditional(p, x, x), true_computation=arm, false_computation=other
        }""")
    args = np.True_, np.ones((2, 3), np.float32)
    run = shrink(Run(module, [args]), has_a_tanh_in_a_branch)
    assert has_a_tanh_in_a_branch(run)
    assert not {"transpose", "reshape"} & {op.opcode for op in run.module.entry.walk()}


def test_a_buried_fault_of_xla_gives_a_script_that_needs_only_jax(tmp_path):
    case = reduction.buried(bundled(wrong_here("xla/power_with_exponent_over_63")), size=60)
    corpus.save_case(tmp_path / "m.hlo", case)
    words = "--inputs", tmp_path / "m.npz", "--backend", "xla", "--out", tmp_path / "out", "--json"
    status, text, _ = hlocheck("reduce", tmp_path / "m.hlo", *words)
    found = json.loads(text)
    assert status == 0 and found["instructions"] <= 10 < found["original_instructions"]
    assert hlocheck(*shlex.split(found["replay"])[1:])[0] == 1
    blocked = "import runpy, sys; sys.modules['hlocheck'] = None; runpy.run_path(sys.argv[1])"
    script = subprocess.run([sys.executable, "-c", blocked, found["script"]], capture_output=True)
    assert script.returncode == 1 and b"WRONG" in script.stderr


@pytest.mark.parametrize("backend", ["ref", "xla"])
def test_a_script_says_right_of_a_right_backend_and_runs_nothing_from_the_module(tmp_path, backend):
    evil = r"\"\"\"; open('pwned', 'w') #\n'''"
    text = f'x = bf16[70] parameter(0)\nz = c64[] constant((1, -0))\nr = tuple(negate(x), z), frontend_attributes={{a="{evil}"}}'
    x = np.append(normal(69), np.nan).astype(ir.element_type("bf16").dtype)
    (tmp_path / "s.py").write_text(standalone_script(Run(hlo(text), [[x]]), backend))
    script = subprocess.run([sys.executable, "s.py"], cwd=tmp_path, capture_output=True, text=True)
    assert (script.stdout, script.returncode) == ("right\n", 0), script.stderr
    assert not (tmp_path / "pwned").exists()


def test_a_users_command_is_the_test(tmp_path):
    corpus.save_case(tmp_path / "m.hlo", bundled("models/softmax"))
    code = "import sys; text = open(sys.argv[1]).read(); sys.exit(3 if 'exponential' in text else 'divide' in text)"
    command = shlex.join([sys.executable, "-S", "-c", code])
    status, text, _ = hlocheck(
        "reduce", tmp_path / "m.hlo", "--test", command, "--out", tmp_path, "--json"
    )
    assert status == 0 and opcodes(ir.load(json.loads(text)["file"])) == ["exponential"]


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["--backend", "ref"], "nothing to reduce"),
        (["--test", shlex.join([sys.executable, "-c", "pass"])], "exits with 0"),
        (["--test", "no-such-program"], "cannot run no-such-program"),
        (["--test", "'unclosed"], "cannot read the command"),
    ],
)
def test_with_no_failure_it_says_so(tmp_path, words, complaint):
    (tmp_path / "m.hlo").write_text("x = f32[2] parameter(0)\ny = f32[2] negate(x)")
    status, _, error = hlocheck("reduce", tmp_path / "m.hlo", *words, "--out", tmp_path)
    assert status == 2 and complaint in error


VARIADIC = """x = f32[4] parameter(0)
    y = s32[4] parameter(1)
    z = f32[] constant(0)
    i = s32[] constant(0)
    """
PAIRS = (
    "a = f32[] parameter(0)\nb = {}[] parameter(1)\nc = {}[] parameter(2)\nd = s32[] parameter(3)\n"
)
ARM = "{ t = (f32[4], s32[4]) parameter(0)\nu = get-tuple-element(t), index=0\nv = get-tuple-element(t), index=1\nw = tuple(tanh(u), v) }"


@pytest.mark.parametrize(
    ("opcode", "text"),
    [
        ("sort", f"(x, y), dimensions={{0}}, to_apply={{ {PAIRS.format('f32', 's32')}e = compare(a, b), direction=LT }}"),
        ("reduce", f"(x, y, z, i), dimensions={{0}}, to_apply={{ {PAIRS.format('s32', 'f32')}e = tuple(add(a, c), add(b, d)) }}"),
        ("opt-barrier", "(tuple(x, y))"),
        ("conditional", f"(i, tuple(x, y), tuple(x, y)), branch_computations={{{ARM}, {ARM}}}"),
    ],
)  # fmt: skip
def test_dead_tuple_elements_go_and_names_are_plain(opcode, text):
    def gives_floats(run):
        ops = (op for op in run.module.entry.instructions if op.opcode == opcode)
        return any("f32[" in str(op.shape) for op in ops)

    module = ir.parse(f"{VARIADIC}odd.name = {opcode}{text}")
    entry = shrink(Run(module, [[normal(4), np.int32([1, 2, 3, 4])]]), gives_floats).module.entry
    assert not any("s32[" in str(op.shape) for op in entry.walk() if op.shape.is_tuple)
    assert [p.name for p in entry.parameters] == [f"p{n}" for n in range(len(entry.parameters))]
    assert entry.root.name == opcode


def test_large_arrays_are_made_small_before_anything_is_tried_on_them(register, tmp_path):
    sizes = []

    def wrong_tanh(b, op):
        sizes.append(op.shape.size)
        return off_by_one(b, op) if op.opcode == "tanh" else None

    register(wrong_tanh)
    (tmp_path / "m.hlo").write_text("x = f32[1000,600] parameter(0)\nr = abs(tanh(negate(x)))")
    words = "-b", "faulty", "--time", 10, "--out", tmp_path, "--json"
    status, text, note = hlocheck("reduce", tmp_path / "m.hlo", *words)
    assert (status, json.loads(text)["opcodes"], max(sizes)) == (0, ["tanh"], 16)
    assert "was not run whole" in note


def test_a_fault_that_needs_an_alias_is_reduced_with_it():
    text = """a = f32[8] parameter(0)\nb = f32[8] parameter(1)\nc = tanh(a)\nd = add(c, b)
        e = negate(d)\nt = tuple(c, d, e)"""
    module = hlo(text, "input_output_alias={{0}: (0, {}, may-alias), {2}: (1, {}, may-alias)}")

    def negates_in_place(run):
        root = run.module.entry.root
        aliases = run.module.attributes.get("input_output_alias", ())
        results = [root.operands[x.output[0]] if x.output else root for x in aliases]
        return any(op.opcode == "negate" for op in results)

    small = shrink(Run(module, [[normal(8), normal(8)]]), negates_in_place)
    assert opcodes(small.module) == ["negate"] and small.module.entry.root.shape.size == 1
