import pickle
import re

import numpy as np
import pytest
from support import bundled, hlo

from hlocheck import corpus, ir, ref
from hlocheck.ir.types import TYPES

X = "x = f32[2,3] parameter(0)\n"


@pytest.mark.parametrize(
    ("text", "line", "column", "words"),
    [
        ("", 1, 1, "expected a computation"),
        (
            "ENTRY e {\n  x = f32[2] parameter(0)\n  y = f32[2] addd(x, x)\n}",
            3,
            14,
            "did you mean 'add'",
        ),
        ("ENTRY e {\n  y = f32[2] add(x, x)\n}", 2, 18, "%x is not defined"),
        ("ENTRY e {\n  x = f33[2] parameter(0)\n}", 2, 7, "unknown element type"),
        ("/* a\nb */ e {\n  x = s8[] constant(200)\n}", 3, 21, "out of range"),
        ("x = s8[2,2] constant({{1, 2, 3}, {4}})", 1, 22, "braces"),
        ("x = f32[2]{1} parameter(0)", 1, 5, "layout"),
        ("x = f32[2] iota(), iota_dimension=one", 1, 35, "an integer"),
        ("e {\n  x = f32[2] parameter(0)", 2, 26, "the end of the text"),
        ("x = " + "(" * 500, 1, 106, "nest deeper"),
    ],
)
def test_parse_errors_give_the_place(text, line, column, words):
    with pytest.raises(ir.ParseError, match=words) as caught:
        ir.parse(text, "m.hlo")
    assert (caught.value.file, caught.value.line, caught.value.column) == ("m.hlo", line, column)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (X + "y = f32[3,2] add(x, x)", r"must be f32\[2,3\]"),
        (X + "y = f32[2,3] not(x)", "pred or signed"),
        (X + "y = f32[2,3] negate(x), dimension={0}", "has no attribute dimension"),
        (X + "y = f32[3,2] transpose(x)", "needs the attribute dimensions"),
        (X + "y = f32[2,2] slice(x), slice={[0:2], [2:4]}", "not a range"),
        (
            X + "y = f32[2,2] dot(x, x), lhs_contracting_dims={0}, rhs_contracting_dims={1}",
            "contracting sizes",
        ),
        (
            X + "y = f32[2] reduce(x, f32[] constant(0)), dimensions={1}, to_apply={add s32}",
            "reducer",
        ),
        ("x = f32[] parameter(1)", "numbered from 0"),
        (
            X + "y = f32[2,3] collective-permute(x), source_target_pairs={{0,1},{2,1}}",
            "target twice",
        ),
        (X + "y = f32[2,3] all-reduce(x), replica_groups={{0,1},{1}}, to_apply={add f32}", "twice"),
        (
            X
            + "y = f32[2,3] all-reduce(x), replica_groups={{0}}, use_global_device_ids=true, to_apply={add f32}",
            "channel_id",
        ),
        (X + "y = f32[6,3] all-gather(x), dimensions={0}, replica_groups={{0,1}}", r"f32\[4,3\]"),
        (X + "y = f32[2,3] negate(x), sharding={devices=[2]0,1}", "tiles 1 dimensions"),
        (
            X + "y = f32[2,3] conditional(s32[] constant(0), x), sharding={replicated}, "
            "branch_computations={{ p = f32[2,3] parameter(0), sharding={devices=[2,1]0,1} }}",
            "shardings must agree",
        ),
        (
            X + "y = f32[2,3] while(x), sharding={replicated}, body={ p = f32[2,3] parameter(0) }, "
            "condition={ p = f32[2,3] parameter(0), sharding={devices=[2,1]0,1}\nc = pred[] constant(false) }",
            "shardings must agree",
        ),
    ],
)
def test_the_verifier_rejects(text, words):
    with pytest.raises(ir.VerifyError, match=words) as caught:
        ir.verify(hlo(text))
    assert caught.value.line >= 3


def test_aliases_must_match_in_size():
    with pytest.raises(ir.VerifyError, match="differ in size"):
        ir.verify(hlo(X + "y = f16[2,3] convert(x)", "input_output_alias={ {}: (0, {}) }"))


@pytest.mark.parametrize(
    ("text", "groups"),
    [
        ("[2,2]<=[2,2]T(1,0)", ((0, 2), (1, 3))),
        ("mesh['a'=2,'b'=2] {'b','a'}", ((0, 2, 1, 3),)),
        ("mesh['a'=4] {'a':(1)2}", ((0, 2), (1, 3))),
        ("mesh['a'=2,'b'=2], device_ids=(3,2,1,0) {'b'}", ((3, 2), (1, 0))),
    ],
)
def test_compact_replica_groups(text, groups):
    module = hlo(X + f"y = f32[2,3] all-reduce(x), replica_groups={text}, to_apply={{add f32}}")
    assert module.entry.root.attr("replica_groups") == groups
    assert text in str(module)


def test_printing_keeps_what_is_not_interpreted():
    extras = 'metadata={op_name="a//b {" source_line=3}, backend_config={"k":{"v":[1]}}'
    module = hlo(
        f"x = f32[<=4]{{0:T(8)}} parameter(0), {extras}\nc = f32[2] constant({{-nan(0x1), -0}})\ne = f32[9] constant({{...}})"
    )
    for piece in (extras, "f32[<=4]{0:T(8)}", "{-nan(0x1), -0.0}", "{...}"):
        assert piece in str(module)


def test_xla_reads_printed_modules_as_it_reads_the_originals():
    xla = pytest.importorskip("jaxlib._hlo")

    def canonical(text):
        return xla.hlo_module_from_text(text).to_string(xla.HloPrintOptions.canonical())

    for path in corpus.find_cases().values():
        if path.parent.name == "forms":  # These are printed in their plain spelling.
            continue
        try:
            original = canonical(path.read_text())
        except RuntimeError as error:  # What one version of XLA has and another lacks.
            unknown = "Unknown opcode: (domain|fma|exp2|log2|shuffle|dot-general|collective-reduce)"
            assert re.search(f'{unknown}|attribute "has_dynamic_root"', str(error)), path
            continue
        assert canonical(str(ir.load(path))) == original, path


def test_a_fragment_takes_its_operands_as_parameters():
    module = ir.parse("%sum = s32[2] add(s32[2] %a, s32[2] %b)")
    assert ref.run(module, np.int32([1, 2]), np.int32([3, 4])).tolist() == [4, 6]


def test_modules_are_immutable_and_picklable():
    module = bundled("models/softmax").module
    with pytest.raises(AttributeError):
        module.entry.root.opcode = "add"
    with pytest.raises(TypeError):
        module.entry.root.attributes["index"] = 1
    assert str(pickle.loads(pickle.dumps(module))) == str(module)


def test_the_builder_infers_and_checks_shapes():
    b = ir.Builder()
    x = b.parameter("f32[2,3]")
    product = b.op("dot", x, x, lhs_contracting_dims=[1], rhs_contracting_dims=[1])
    assert (
        ref.run(ir.parse(str(b.module(product))), np.ones((2, 3), np.float32)).tolist()
        == [[3, 3]] * 2
    )
    with pytest.raises(ir.VerifyError, match="same shape"):
        b.op("add", x, product)


@pytest.mark.parametrize("form", ["text", "bytecode", "proto", "function"])
def test_jax_formats(tmp_path, form):
    jax = pytest.importorskip("jax")
    x, table = np.arange(40, dtype=np.float32), np.arange(40, dtype=np.float32) ** 2
    lowered = jax.jit(lambda x: x + table).lower(x)
    with (tmp_path / "m").open("wb") as file:
        if form == "bytecode":
            lowered.compiler_ir().operation.write_bytecode(file)
        else:
            file.write(
                lowered.as_text().encode()
                if form == "text"
                else lowered.compiler_ir("hlo").as_serialized_hlo_module_proto()
            )
    module = ir.from_jax(lambda x: x + table, x) if form == "function" else ir.load(tmp_path / "m")
    np.testing.assert_array_equal(ref.run(module, x), x + table)


@pytest.mark.parametrize("name", [t.name for t in TYPES.values() if t.is_float and t.bits <= 8])
def test_xla_and_the_parser_read_back_every_printed_narrow_float(name):
    xla, element, b = pytest.importorskip("jaxlib._hlo"), ir.element_type(name), ir.Builder()
    values = np.arange(1 << element.bits, dtype=np.uint8).view(element.dtype)
    values = values[~np.isnan(values.astype(np.float32))]
    text, options = str(b.module(b.constant(values))), xla.HloPrintOptions()
    options.print_large_constants = True
    for printed in (text, xla.hlo_module_from_text(text).to_string(options)):
        assert ir.parse(printed).entry.root.attr("value").tobytes() == values.tobytes()
