"""Modules and inputs as they are found: in logs, from older tools, in checkpoints."""

import bz2

import ml_dtypes
import numpy as np
import pytest
from click.testing import CliRunner
from safetensors.numpy import save_file

from hlocheck import corpus, ir, ref
from hlocheck.difftest.cli import main

HLO = """HloModule m, entry_computation_layout={(f32[2]{0})->f32[2]{0}}

twice {
  a = f32[2] parameter(0)
  ROOT r = f32[2] add(a, a)
}

ENTRY module {
  x = f32[2] parameter(0), metadata={op_name="HloModule x, y"}
  ROOT y = f32[2] call(x), to_apply=twice
}"""
MLIR = """#loc1 = loc("x")
module @m attributes {mhlo.num_partitions = 1 : i32} {
  func.func @main(%x: tensor<2xf32> loc(#loc1)) -> tensor<2xf32> {
    %0 = stablehlo.add %x, %x : tensor<2xf32> loc(#loc2)
    return %0 : tensor<2xf32>
  }
}
#loc2 = loc("y")"""
X = np.float32([1, 2])


def prefixed(prefix):
    return lambda text: "\n".join(
        f"{prefix.format(n=n)}{line}".rstrip() for n, line in enumerate(text.split("\n"), 8)
    )


def around(text):
    return f'Compiling "f" (attempt 1) {{\n{text}\nTraceback (most recent call last):\n  x = run(y)\nDone.'


GLOG = "I0102 11:22:33.4567{n}   42 service.cc:{n}] "
LOGS = {
    "lines around": around,
    "glog": lambda text: prefixed(GLOG)(around(text)),
    "ci and glog": lambda text: prefixed("2026-01-02T03:04:{n}.123Z ")(
        around(prefixed(GLOG)(text))
    ),
    "quoted twice": lambda text: "You wrote:\n" + prefixed("> > ")(text) + "\n\nThanks",
    "pytest": lambda text: (
        ">  assert f(x)\n" + prefixed("\x1b[31mE   \x1b[0m    ")(text) + "\n\ntest_f.py:3: Error"
    ),
    "docker": prefixed("trainer-1  | "),
    "torch": lambda text: (
        f"[ScheduleSyncTensorsGraph]\nHashes: (00)\n\n## BEGIN_GRAPH\n{text}\n\n## END_GRAPH\n"
    ),
}


def loaded(tmp_path, text, *arguments):
    (tmp_path / "file").write_text(text)
    return ir.load(tmp_path / "file", *arguments)


@pytest.mark.parametrize("log", LOGS)
@pytest.mark.parametrize("text", [HLO, MLIR], ids=["hlo", "mlir"])
def test_a_module_is_read_from_a_log(tmp_path, log, text):
    if text is MLIR:
        pytest.importorskip("jax")
    assert ref.run(loaded(tmp_path, LOGS[log](text)), X).tolist() == [2, 4]


def test_a_log_may_hold_several_modules_and_keeps_its_lines(tmp_path):
    first = "I0102 11:22:33.4 7 a.cc:1] Before: " + HLO
    (tmp_path / "log").write_text(
        around(f"{first}\nnoise\n{prefixed('E  ')(HLO.replace('add', 'ad'))}")
    )
    good, bad = ir.find_modules(tmp_path / "log")
    assert ref.run(good.load(), X).tolist() == [2, 4]
    with pytest.raises(ir.ParseError, match="log:18:22: unknown opcode 'ad'"):
        bad.load()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (HLO.replace("twice {", "twice {\nW0102 11:22:33.4 7 b.cc:1] slow"), "looks like a log"),
        ('{"message": "' + HLO.replace("\n", "\\n") + '"}', "in a string"),
        ("## BEGIN_GRAPH\nIR {\n  %0 = f32[] xla::device_data()\n}", "XLA_SAVE_TENSORS_FMT=hlo"),
        (HLO + "\n  ROOT z = f32[2] negate(y)\n}", "expected"),
    ],
)
def test_what_cannot_be_cut_out_is_explained(text, cause):
    with pytest.raises(ir.ParseError, match=cause):
        ir.parse(text)


def test_a_module_in_a_recovery_table_is_not_a_second_one():
    table = ', origin_recovery_table={\n  {"a"} : {"b"},\n  "\n    HloModule inner\n    ENTRY e { ROOT p = f32[] parameter(0) }\n  "\n}'
    assert ir.parse(HLO.replace("\n", f"{table}\n", 1)).name == "m"


@pytest.mark.parametrize("level", [1, 5])
def test_bzip2_at_any_level(tmp_path, level):
    (tmp_path / "m").write_bytes(bz2.compress(HLO.encode(), level))
    assert ir.load(tmp_path / "m").name == "m"


@pytest.mark.parametrize(
    "body",
    [
        '%0 = "stablehlo.reverse"(%x) {dimensions = dense<0> : tensor<1xi64>} : (T) -> T',
        """%p = "stablehlo.slice"(%x) {start_indices = dense<1> : tensor<1xi64>, limit_indices = dense<[2]> : tensor<1xi64>,
          strides = dense<1> : tensor<1xi64>} : (T) -> tensor<1xf32>
        %c = stablehlo.constant dense<1.0> : tensor<f32>
        %0 = "stablehlo.pad"(%p, %c) {edge_padding_low = dense<0> : tensor<1xi64>, edge_padding_high = dense<1> : tensor<1xi64>,
          interior_padding = dense<0> : tensor<1xi64>} : (tensor<1xf32>, tensor<f32>) -> T""",
        """%r = "mhlo.reverse"(%x) {dimensions = dense<0> : tensor<1xi64>} : (T) -> T
        %p = "mhlo.compare"(%x, %x) {comparison_direction = "EQ"} : (T, T) -> tensor<2xi1>
        %0 = "mhlo.select"(%p, %r, %x) : (tensor<2xi1>, T, T) -> T""",
        """%r = "stablehlo.reverse"(%x) {dimensions = dense<0> : tensor<1xi64>} : (T) -> T
        %p = "stablehlo.compare"(%x, %x) {comparison_direction = #stablehlo<"comparison_direction EQ">} : (T, T) -> tensor<2xi1>
        %0 = stablehlo.select %p, %r, %x : tensor<2xi1>, T""",
    ],
)
def test_the_attributes_of_earlier_versions(tmp_path, body):
    pytest.importorskip("jax")
    text = f"module {{\nfunc @forward(%x: T) -> T {{\n{body}\nreturn %0 : T\n}}\n}}".replace(
        "T", "tensor<2xf32>"
    )
    assert ref.run(loaded(tmp_path, text), X).tolist() == [2, 1]


def test_the_entry_is_the_function_that_nothing_calls(tmp_path):
    pytest.importorskip("jax")
    inner = "func.func @g(%x: T) -> T { %0 = stablehlo.negate %x : T\nreturn %0 : T }\n".replace(
        "T", "tensor<2xf32>"
    )
    outer = inner.replace("@g", "@f").replace(
        "stablehlo.negate %x :", "call @g(%x) : (tensor<2xf32>) ->"
    )
    assert ref.run(loaded(tmp_path, outer + inner), X).tolist() == [-1, -2]
    with pytest.raises(ir.ParseError, match=r"no @main; choose one, as in .*#h, from #1 g, #2 h"):
        loaded(tmp_path, inner + inner.replace("@g", "@h"))
    with pytest.raises(ir.ParseError, match=r"file:2:\d+: cannot read it as StableHLO: .*negat"):
        loaded(tmp_path, "\n" + inner.replace("negate", "negat"))


def test_unbounded_hlo_is_refined_by_its_arguments(tmp_path):
    pytest.importorskip("jax")
    text = """x = f32[?] parameter(0)
    n = s32[1] reshape(s32[] get-dimension-size(x), dimensions={0})
    b = f32[?] custom-call(f32[] constant(3), n), custom_call_target="mhlo.dynamic_broadcast_in_dim", backend_config={broadcast_dimensions=[]}
    y = f32[?] multiply(x, b)"""
    assert ref.run(loaded(tmp_path, text, [X]), X).tolist() == [3, 6]


CHECKPOINTED = ir.parse(
    """params__h___0___w__.1 = bf16[2] parameter(0), metadata={op_name="params[\\'h\\'][0][\\'w\\']"}
    params__b__.1 = f32[2] parameter(1)
    x.1 = f32[2] parameter(2)
    y = f32[2] add(f32[2] multiply(x.1, params__h___0___w__.1), params__b__.1)"""
)


@pytest.mark.parametrize("keys", [("h.0.w", "b"), ("params/h/0/w", "params/b")])
def test_safetensors_are_matched_by_name(tmp_path, keys):
    arrays = {keys[1]: 10 * X, keys[0]: X.astype(ml_dtypes.bfloat16), "unused": np.int8([1])}
    save_file(arrays, tmp_path / "model.safetensors")
    np.save(tmp_path / "x.npy", -X)
    (arguments,) = corpus.load_inputs(
        [tmp_path / "x.npy", tmp_path / "model.safetensors"], CHECKPOINTED
    )
    assert ref.run(CHECKPOINTED, *arguments).tolist() == [9, 16]
    with pytest.raises(ir.InputError, match=r"the module needs arg2: f32\[2\] \(x\)"):
        corpus.load_inputs(tmp_path / "model.safetensors", CHECKPOINTED)


def test_a_name_that_fits_two_arrays_is_refused(tmp_path):
    save_file({"h.0.w": X, "h/0/w": X, "b": X, "x": X}, tmp_path / "s")
    with pytest.raises(ir.InputError, match=r"any of .* could be %params__h"):
        corpus.load_inputs(tmp_path / "s", CHECKPOINTED)


@pytest.mark.parametrize(
    ("saved", "wanted", "said"),
    [
        ("int4", "f8e4m3fn", "its bytes do not look like f8e4m3fn"),
        ("float8_e4m3fn", "s4", "its bytes do not look like s4"),
        ("int4", "s4", "may be s4 or another one-byte type"),
        ("float8_e4m3fn", "f8e4m3fnuz", "may be f8e4m3fnuz or another one-byte type"),
    ],
)
def test_an_argument_that_has_lost_its_type_is_refused(tmp_path, saved, wanted, said):
    np.savez(tmp_path / "x.npz", np.array([3, -2], getattr(ml_dtypes, saved)))
    (tmp_path / "m").write_text(f"x = {wanted}[2] parameter(0)")
    result = CliRunner().invoke(
        main, ["run", str(tmp_path / "m"), "-b", "ref", "--inputs", str(tmp_path / "x.npz")]
    )
    assert "did not keep the type of arr_0" in result.output and said in result.output
    assert result.exit_code == 2


def test_instructions_before_a_root_on_its_line_are_no_prefix():
    module = ir.parse("HloModule m\nf {\nx = f32[] parameter(0) ROOT y = f32[] constant(1)\n}")
    assert len(module.entry.parameters) == 1
