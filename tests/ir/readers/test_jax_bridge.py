import functools
import re
from typing import NamedTuple

import numpy as np
import pytest
from click.testing import CliRunner

from hlocheck import difftest, gpu, ir, ref
from hlocheck.difftest.cli import main
from hlocheck.ir.readers.jax_bridge import from_lowered, from_stablehlo
from hlocheck.ir.readers.mlir import bytecode_of
from hlocheck.ir.rewrite import rewrite_module

jax = pytest.importorskip("jax")
jnp, P = jax.numpy, jax.sharding.PartitionSpec

X = np.arange(32, dtype=np.float32).reshape(4, 8)


@pytest.fixture(params=["shardy", "gspmd"])
def mesh(request):
    if request.param == "gspmd" and "jax_use_shardy_partitioner" not in jax.config.values:
        pytest.skip("this jax has only Shardy")
    from jax._src.config import use_shardy_partitioner

    with use_shardy_partitioner(request.param == "shardy"):
        yield jax.sharding.Mesh(np.array(jax.devices()[:4]).reshape(2, 2), ("a", "b"))


def numbered(x, axes):
    return x + 100 * jax.lax.axis_index(axes)


def manual_programs(mesh):
    def shard_map(body, spec, out=None, **options):
        return jax.shard_map(body, mesh=mesh, in_specs=spec, out_specs=out or spec, **options)

    inner = jax.shard_map(
        lambda x: x * x.sum(), in_specs=P(None, "b"), out_specs=P(None, "b"), axis_names={"b"}
    )
    return {
        "axis_index": shard_map(lambda x: numbered(x, ("b", "a")), P("a", "b")),
        "two axes on one dimension": shard_map(lambda x: numbered(x, "a"), P(("b", "a"))),
        "psum": shard_map(lambda x: jax.lax.psum(x, "b"), P("a", "b"), P("a", None)),
        "partly manual": shard_map(lambda x: x * x.sum(), P("b"), axis_names={"b"}),
        "nested": shard_map(inner, P("a"), axis_names={"a"}),
    }


@pytest.mark.parametrize(
    "name", ["axis_index", "two axes on one dimension", "psum", "partly manual", "nested"]
)
def test_a_manual_region_gives_what_jit_gives(mesh, name):
    function = jax.jit(manual_programs(mesh)[name])
    lowered, wanted = function.lower(X), np.asarray(function(X))
    traced = ir.from_jax(function, X)
    without_count = ir.parse(str(traced).replace(", num_partitions=4", ""))
    forms = lowered.as_text(), bytecode_of(lowered.compiler_ir())
    for module in (traced, without_count, *(from_stablehlo(form, "f") for form in forms)):
        assert module.num_partitions == 4
        np.testing.assert_array_equal(ref.run(module, X), wanted)
    np.testing.assert_array_equal(gpu.compile(traced, device="simulator").run(X), wanted)


def test_a_manual_region_with_too_few_partitions_is_refused(mesh):
    text = str(ir.from_jax(manual_programs(mesh)["axis_index"], X))
    with pytest.raises(ir.UnsupportedError, match="for 4 devices, and num_partitions is 1"):
        ref.run(ir.parse(text.replace("num_partitions=4", "num_partitions=1")), X)


def test_a_token_crosses_a_manual_region():
    shardings = (
        '"#sdy.sharding_per_value<[<mesh<[\\"x\\"=2]>, []>, <mesh<[\\"x\\"=2]>, [{\\"x\\"}]>]>"'
    )
    module = ir.parse(
        f"""x = f32[4] parameter(0)
        a = (token[], f32[2]) custom-call(after-all(), x), custom_call_target="xla.sdy.GlobalToLocalShape", frontend_attributes={{xla.sdy.in_shardings={shardings}}}
        r = f32[2] reverse(a#1), dimensions={{0}}
        b = (token[], f32[4]) custom-call(a#0, r), custom_call_target="xla.sdy.LocalToGlobalShape", frontend_attributes={{xla.sdy.out_shardings={shardings}}}
        y = f32[4] copy(b#1)"""
    )
    assert ref.run(module, X[0, :4]).tolist() == [1, 0, 3, 2]
    assert difftest.check(module, X[0, :4], device="simulator").verdict == "pass"


def test_a_sharded_array_keeps_its_partitions(mesh):
    module = ir.from_jax(jnp.cumsum, jax.device_put(X, jax.sharding.NamedSharding(mesh, P("b"))))
    assert module.num_partitions == 4
    assert module.entry.parameters[0].shardings[0].tiles == (2, 1, 2)
    np.testing.assert_array_equal(ref.run(module, X), np.cumsum(X))


def test_stablehlo_keeps_its_replicas():
    text = """module attributes {mhlo.num_replicas = 3 : i32} { func.func @main() -> tensor<ui32> {
      %0 = stablehlo.replica_id : tensor<ui32>
      return %0 : tensor<ui32> } }"""
    assert from_stablehlo(text, "f").replica_count == 3


def test_every_frame_of_the_stack_is_kept():
    def innermost(x):
        return jnp.tanh(x)

    def outer(x):
        return innermost(x)

    tables = from_lowered(jax.jit(outer).lower(X), "f").stack_frames
    assert __file__ in tables
    for function in (innermost, outer):
        (number,) = re.findall(rf'(\d+) "\S*\.{function.__name__}"', tables)
        assert f"function_name_id={number} line={function.__code__.co_firstlineno + 1} " in tables


def test_the_parameters_are_all_the_arguments_and_no_tokens():
    def f(unused_key, x, unused):
        jax.debug.print("{}", x, ordered=True)
        return x + 1

    module = from_lowered(jax.jit(f).lower(jax.random.key(0), X, np.int8(1)), "f")
    assert [str(p.shape) for p in module.entry.parameters] == ["u32[2]", "f32[4,8]", "s8[]"]
    np.testing.assert_array_equal(ref.run(module, np.uint32([0, 0]), X, 1), X + 1)


def calling(callback, x):
    return jax.pure_callback(callback, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


def test_callbacks_run_and_effects_do_not(capsys):
    def f(x):
        jax.debug.print("seen {}", x)
        y = jax.experimental.io_callback(
            np.negative, jax.ShapeDtypeStruct(x.shape, x.dtype), x, ordered=True
        )
        return calling(np.square, x) + y

    module = rewrite_module(ir.from_jax(f, X), lambda *_: None)
    np.testing.assert_array_equal(ref.run(module, X), X * X - X)
    assert "callback=" not in str(module) and not capsys.readouterr().out


def test_a_callback_from_a_file_is_refused_only_when_it_is_reached():
    def f(x):
        return jax.lax.cond(x > 0, functools.partial(calling, np.sin), jnp.negative, x)

    module = ir.parse(str(ir.from_jax(f, np.float32(1))))
    assert ref.run(module, -2.0) == 2
    with pytest.raises(ir.UnsupportedError, match=r"%pure_callback\S* calls Python"):
        ref.run(module, 2.0)


def test_a_callback_that_raises_is_named():
    module = ir.from_jax(functools.partial(calling, lambda _: 1 // 0), X)
    with pytest.raises(ir.ExecutionError, match="its Python callback failed: ZeroDivisionError"):
        ref.run(module, X)


@pytest.mark.parametrize("x", [X.T, X[0]])
def test_the_csr_product(x):
    from jax.experimental import sparse

    dense = X * (X % 3 == 0) * (X > 7)
    matrix = sparse.BCSR.fromdense(dense, nse=12)
    module = ir.from_jax(lambda m, x: m @ x, matrix, x)
    np.testing.assert_array_equal(ref.run(module, *jax.tree.leaves(matrix), x), dense @ x)


class State(NamedTuple):
    x: np.ndarray


@pytest.fixture(scope="module")
def exported():
    def f(unused, x, y):
        return jax.lax.platform_dependent(x @ y.T, cpu=jnp.ravel, default=lambda z: -z.ravel())

    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 8"), np.float32)
    return jax.export.export(jax.jit(f), platforms=["tpu", "cpu"])(rows, rows, rows)


def test_an_exported_function_takes_its_sizes_from_its_inputs(exported, tmp_path):
    path = tmp_path / "f.bin"
    path.write_bytes(exported.serialize())
    np.testing.assert_array_equal(ref.run(ir.load(path, [X] * 3), X, X, X), (X @ X.T).ravel())
    with pytest.raises(ir.InputError, match=r"symbolic shapes, \(f32\[\?,8\].*give --inputs"):
        ir.load(path)
    with pytest.raises(ir.InputError, match="the inputs make b both 4 and 2"):
        ir.load(path, [X, X, X[:2]])
    with pytest.raises(ir.InputError, match=r"takes \(f32\[\?,8\]"):
        ir.load(path, [X, X, X.T])
    path.write_bytes(exported.serialize()[:-300])
    with pytest.raises(ir.ParseError, match="cannot read"):
        ir.load(path, [X] * 3)


def test_an_export_is_read_without_its_classes(tmp_path):
    from jax._src.export import _export

    jax.export.register_namedtuple_serialization(State, serialized_name="State")
    (tmp_path / "f").write_bytes(jax.export.export(jax.jit(lambda s: -s.x))(State(X)).serialize())
    del _export.deserialization_registry["State"]
    np.testing.assert_array_equal(ref.run(ir.load(tmp_path / "f"), X), -X)


@pytest.mark.parametrize("form", ["serialize", "mlir_module", "mlir_module_serialized"])
@pytest.mark.parametrize("function", [jnp.negative, jnp.ravel])
def test_the_command_refines_symbolic_shapes(tmp_path, form, function):
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 8"), np.float32)
    data = getattr(jax.export.export(jax.jit(function))(rows), form)
    data = data() if callable(data) else data
    (tmp_path / "f").write_bytes(data.encode() if isinstance(data, str) else data)
    np.save(tmp_path / "x.npy", X[:3])
    command = ["run", str(tmp_path / "f"), "-b", "ref"]
    result = CliRunner().invoke(main, [*command, "--inputs", str(tmp_path / "x.npy")])
    assert result.exit_code == 0 and "23." in result.output
    refused = CliRunner().invoke(main, command)
    assert refused.exit_code and "--inputs" in refused.output


def test_a_call_of_a_symbolic_export_is_refined(exported):
    np.testing.assert_array_equal(
        ref.run(ir.from_jax(exported.call, X, X, X), X, X, X), (X @ X.T).ravel()
    )
