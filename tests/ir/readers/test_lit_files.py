"""StableHLO as compiler teams keep it."""

import numpy as np
import pytest

from hlocheck import ir, ref

pytest.importorskip("jax")

X = np.float32([1, -2])
T = "tensor<2xf32>"


def function(name, op="stablehlo.negate %x", visibility=""):
    return (
        f"func.func {visibility} @{name}(%x: {T}) -> {T} {{\n%0 = {op} : {T}\nreturn %0 : {T}\n}}\n"
    )


def caller(name, callee):
    return function(name).replace("stablehlo.negate %x :", f"call @{callee}(%x) : ({T}) ->")


@pytest.fixture
def saved(tmp_path):
    def save(text):
        (tmp_path / "a.mlir").write_text(text)
        return str(tmp_path / "a.mlir")

    return save


def results(path):
    found = ir.find_modules(path)
    return {s.name.rpartition("#")[2]: ref.run(s.load(), X).tolist() for s in found}


def test_each_public_function_is_a_module(saved):
    inner = function("inner", visibility="private")
    path = saved(function("size", "stablehlo.abs %x") + caller("minus", "inner") + inner)
    assert results(path) == {"size": [1, 2], "minus": [-1, 2]}
    assert ir.load(f"{path}#minus").name == "minus"
    assert ref.run(ir.load(f"{path}#inner"), X).tolist() == [-1, 2]
    with pytest.raises(ir.InputError, match="no module #other; it has #1 size, #2 minus"):
        ir.load(f"{path}#other")


def test_main_is_the_default_and_hides_no_other_function(saved):
    path = saved(function("size", "stablehlo.abs %x") + function("main") + caller("again", "main"))
    assert results(path) == {"size": [1, 2], "main": [-1, 2], "again": [-1, 2]}
    assert ref.run(ir.load(path), X).tolist() == [-1, 2]


@pytest.mark.parametrize("between", ["// -----\n", ""])
def test_several_modules_in_a_file(saved, between):
    parts = [f"module {{\n{function('main', op)}}}\n" for op in ("stablehlo.abs %x", "stablehlo.negate %x")]  # fmt: skip
    path = saved(f"// RUN: opt\n{between}" + between.join(parts))
    assert results(path) == {"1": [1, 2], "2": [-1, 2]}
    with pytest.raises(ir.ParseError, match="choose one"):
        ir.load(path)


def test_a_foreign_op_stops_only_its_own_function(saved):
    foreign = function("odd").replace("stablehlo.negate %x :", f'"acme.op"(%x) : ({T}) ->')
    odd, good = ir.find_modules(saved(foreign + function("good")))
    assert ref.run(good.load(), X).tolist() == [-1, 2]
    with pytest.raises(ir.UnsupportedError, match=r"acme\.op"):
        odd.load()


def test_foreign_attributes_are_dropped_and_others_kept(saved):
    text = function("main", "stablehlo.negate %x {acme.sign = [#acme<known NO>]}").replace(
        f"%x: {T}", f'%x: {T} {{acme.kind = #acme.kind<input>, mhlo.sharding = "{{replicated}}"}}'
    )
    module = ir.load(saved(f"module attributes {{acme.chip = #acme.chip<2>}} {{{text}}}"))
    assert ref.run(module, X).tolist() == [-1, 2]
    assert module.entry.parameters[0].shardings


def constant(kind, digits):
    return f"""func.func @main() -> tensor<2x{kind}> {{
      %0 = stablehlo.constant dense_resource<w> : tensor<2x{kind}>
      return %0 : tensor<2x{kind}>
    }}""" + (digits and f'{{-# dialect_resources: {{builtin: {{w: "0x04000000{digits}"}}}} #-}}')


@pytest.mark.parametrize(
    ("kind", "digits", "expected"),
    [("f32", "0000803F00000040", [1, 2]), ("bf16", "803F00C0", [1, -2]), ("i1", "0001", [0, 1])],
)
def test_resources(saved, kind, digits, expected):
    assert ref.run(ir.load(saved(constant(kind, digits)))).tolist() == expected


def test_a_resource_that_is_missing_or_cut_short(saved):
    with pytest.raises(ir.InputError, match="has lost its values"):
        ref.run(ir.load(saved(constant("f32", ""))))
    with pytest.raises(ir.ParseError, match="resource w has 6 bytes"):
        ir.load(saved(constant("f32", "0000803F0000")))
    with pytest.raises(ir.ParseError, match="resource w has 4 bytes"):
        ir.load(saved(constant("f32", "0000803F")))


def test_shardys_collectives_keep_the_global_value(saved):
    text = f"""sdy.mesh @m = <["a"=2]>
    func.func @f(%x: {T} {{sdy.sharding = #sdy.sharding<@m, [{{}}]>}}) -> {T} {{
      %0 = sdy.all_slice [{{"a"}}] %x out_sharding=<@m, [{{"a"}}]> : {T}
      %1 = sdy.all_gather [{{"a"}}] %0 out_sharding=<@m, [{{}}]> : {T}
      return %1 : {T}
    }}"""
    assert ref.run(ir.load(saved(text)), X).tolist() == [1, -2]


def test_a_complex_constant_beside_a_foreign_attribute(saved):
    text = """func.func @main() -> tensor<complex<f32>> attributes {acme.a = #acme.a<1>} {
      %0 = stablehlo.constant dense<(1.0, 2.0)> : tensor<complex<f32>>
      return %0 : tensor<complex<f32>>
    }"""
    assert ref.run(ir.load(saved(text))) == 1 + 2j
