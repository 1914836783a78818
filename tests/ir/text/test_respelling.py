"""HLO's rarer forms, on both executors."""

import ml_dtypes
import numpy as np
import pytest
from support import hlo

from hlocheck import gpu, ir, ref
from hlocheck.ir.devices import implied_devices
from hlocheck.ir.values import flatten

X = "x = f32[2] constant({257, 3})\nh = bf16[2] constant({2, 5})\n"
ADD = "{ a = f32[2] parameter(0)\nb = f32[2] parameter(1)\nr = f32[2] subtract(a, b) }"
TILED = "i = s32[8] iota(), iota_dimension=0\nm = s32[2,4]{1,0:T(2,2)} reshape(i)\n"


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        (X + "y = f32[2] multiply(x, h)", [514, 15]),
        (X + "y = bf16[2] add(h, x)", [260, 8]),
        (X + "y = subtract(h, x)", [-255, 2]),
        (X + "y = pred[2] compare(x, bf16[2] copy(x)), direction=GT", [1, 0]),
        (X + "y = bf16[4] concatenate(x, h), dimensions={0}", [256, 3, 2, 5]),
        (X + "y = f32[] reduce(h, f32[] constant(256)), dimensions={0}, to_apply={add f32}", [263]),
        (
            X + "y = f32[] reduce(x, bf16[] constant(0)), dimensions={0}, to_apply={maximum bf16}",
            [256],
        ),
        (
            X
            + "y = (f32[]) reduce(x, f32[] constant(0)), dimensions={0}, to_apply={ a = f32[] parameter(0)\nb = f32[] parameter(1)\nr = (f32[]) tuple(add(a, b)) }",
            [260],
        ),
        (
            X
            + "y = f32[2] scatter(x, s32[1] constant({1}), bf16[1] constant({4})), update_window_dims={}, "
            "inserted_window_dims={0}, scatter_dims_to_operand_dims={0}, index_vector_dim=1, to_apply={add bf16}",
            [257, 7],
        ),
        ("y = s32[2,2] constant(7)", [7, 0, 0, 0]),
        (
            X
            + "t = (f32[2], (bf16[2], f32[2])) tuple(x, tuple(h, x))\ny = f32[2] add(f32[2] %t#1#1, t#0)",
            [514, 6],
        ),
        (
            X + f"s = ((f32[2]), (), s32[]) call-start(x), to_apply={ADD}\n"
            "u = ((f32[2], f32[2]), ()) call-update(s, negate(x))\ny = f32[2] call-done(u)",
            [514, 6],
        ),
        (
            X + f"s = ((f32[2], f32[2]), f32[2]) async-start(x, negate(x)), calls={ADD}\n"
            "u = ((f32[2], f32[2]), f32[2], u32[]) async-update(s)\ny = f32[2] async-done(u)",
            [514, 6],
        ),
        (TILED + "y = s32[8]{0:T(4)} bitcast(m)", [0, 1, 4, 5, 2, 3, 6, 7]),
        (TILED + "y = s32[2,2,2]{2,0,1:T(2,2)} bitcast(m)", [*range(8)]),
        ("i = s32[3]{0:T(4)} constant({1, 2, 3})\ny = s32[2]{0:T(4)} bitcast(i)", [1, 2]),
    ],
)
def test_a_rare_form_means_its_plain_one(device, text, wanted):
    module = hlo(text)
    assert module.entry.root.name == "y" and str(ir.parse(str(module))) == str(module)
    for result in (ref.run(module), gpu.compile(module, device=device).run()):
        assert flatten(result)[0].astype(float).ravel().tolist() == wanted


def test_a_large_constant_of_one_number_stays_short():
    module = ir.parse(str(hlo("y = f32[1000,1000] constant(-2)")))
    assert len(str(module)) < 200 and module.entry.root.attr("value").sum() == -2


def test_a_late_operand_cannot_be_left_behind():
    with pytest.raises(
        ir.ParseError, match="%s: an op that gets operands or its result late must end"
    ):
        hlo(X + f"s = ((f32[2]), (), s32[]) call-start(x), to_apply={ADD}")


def test_only_floats_may_differ():
    with pytest.raises(ir.VerifyError, match="must have the same shape"):
        ir.verify(hlo(X + "y = f32[2] add(x, s32[2] constant({1, 2}))"))


def test_a_scalars_empty_layout_is_not_printed():
    assert "{}" not in str(
        hlo("y = s32[]{} parameter(0)", "entry_computation_layout={(s32[]{})->s32[]{}}")
    )


ROUTE = "frontend_attributes={_xla_send_recv_source_target_pairs={{0,1}}}"
OFFSETS = "o = s32[] constant(0)\nl = s32[] constant(1)\n"


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        (
            "y = bf16[2] all-reduce(bf16[2] convert(x)), replica_groups={{0,1}}, to_apply={add f32}",
            [[4, 6], [4, 6]],
        ),
        (
            "y = f32[2] collective-permute(x), channel_id=1, source_target_pairs={{0,1},{1,0}}",
            [[3, 4], [1, 2]],
        ),
        (
            OFFSETS
            + "y = f32[2] collective-permute(x, x, tuple(l), tuple(o)), source_target_pairs={{0,1}}, slice_sizes={{1}}",
            [[1, 2], [2, 4]],
        ),
        (
            OFFSETS
            + "s = (f32[2], f32[2], u32[], u32[]) collective-permute-start(x, x, tuple(tuple(o), tuple(l)), "
            "tuple(tuple(l), tuple(o))), source_target_pairs={{0,1},{1,0},{0,1}}, slice_sizes={{1},{1}}\n"
            "y = f32[2] collective-permute-done(s)",
            [[1, 3], [2, 1]],
        ),
        (
            f"t = token[] after-all()\nr = (f32[2], u32[], token[]) recv(t), channel_id=2, {ROUTE}\n"
            f"s = f32[2] send(x, t), channel_id=1, {ROUTE}\nd = token[] send-done(s), channel_id=1\n"
            "e = (f32[2], token[]) recv-done(r), channel_id=2\ny = f32[2] copy(e#0)",
            [[0, 0], [1, 2]],
        ),
        (
            "s = async-start(x), calls={ p = f32[2] parameter(0)\nt = token[] after-all()\n"
            f"a = send(p, t), channel_id=0, {ROUTE}\nb = (f32[2], u32[], token[]) recv(t), channel_id=0, {ROUTE}\n"
            "c = tuple(a, b) }\nd = async-done(s)\ny = f32[2] copy(d#1#0)",
            [[0, 0], [1, 2]],
        ),
    ],
)
def test_a_rare_collective_finds_its_devices(text, wanted):
    module, arguments = (
        hlo("x = f32[2] parameter(0)\n" + text),
        [[x] for x in np.float32([[1, 2], [3, 4]])],
    )
    assert implied_devices(module) == 2
    program = gpu.compile(module, device="simulator")
    for results in (ref.run_replicated(module, arguments), program.run_replicated(arguments)):
        assert np.array(results).astype(float).tolist() == wanted


def test_a_partly_manual_region_is_joined_along_its_manual_axis_alone():
    text = """x = bf16[4] parameter(0), sharding={devices=[4]<=[4]}
    part = bf16[2] custom-call(x), custom_call_target="SPMDFullToShardShape", sharding={devices=[2,2]<=[2,2]T(1,0) last_tile_dims={manual}}
    turned = bf16[2] reverse(part), dimensions={0}
    y = bf16[4] custom-call(turned), custom_call_target="SPMDShardToFullShape", sharding={devices=[4]<=[4]}"""
    module, x = hlo(text), np.arange(4).astype(ml_dtypes.bfloat16)
    for result in (ref.run(module, x), gpu.compile(module, device="simulator").run(x)):
        assert result.tolist() == [1, 0, 3, 2]


def test_an_empty_iota_counts_nothing():
    assert ref.run(hlo("y = f32[1000000000000,0] iota(), iota_dimension=0")).size == 0
