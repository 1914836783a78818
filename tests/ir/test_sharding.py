import numpy as np
import pytest

from hlocheck import ir
from hlocheck.ir.meshes import Axis, Mesh
from hlocheck.ir.sharding import Kind, Sharding, read_sharding, read_shardy

MESH = Mesh((("x", 2), ("y", 4)))
REPLICATED, MANUAL = Kind.REPLICATED, Kind.MANUAL


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("{ replicated }", Sharding()),
        ('{maximal device=3 metadata={op_name="a{"}}', Sharding(Kind.MAXIMAL, devices=(3,))),
        ("{unknown shard_as 1}", Sharding(Kind.UNKNOWN)),
        ("{devices=[2,2]<=[2,2]T(1,0)}", Sharding.tiled([[0, 2], [1, 3]])),
        ("{devices=[1,2]1,0 last_tile_dim_replicate}", Sharding.tiled([[1, 0]], [REPLICATED])),
        (
            "{devices=[2,1]<=[2] last_tile_dims={manual, replicated}}",
            Sharding.tiled([[0], [1]], [MANUAL, REPLICATED]),
        ),
        ("{{manual}, {replicated}}", Sharding(Kind.TUPLE, elements=(Sharding(MANUAL), Sharding()))),
        (
            "{mesh['x'=2,'y'=2], device_ids=(3,2,1,0), [{'y',?}], replicated={'x'}}",
            Sharding.tiled([[3, 1], [2, 0]], [REPLICATED]),
        ),
        (
            "{mesh['x'=4] [{'x':(2)2}], unreduced=max{'x':(1)2}}",
            Sharding.tiled([[0, 2], [1, 3]], [Kind.UNREDUCED]),
        ),
        ("{mesh['x'=2] replicated}", Sharding()),
    ],
)
def test_a_sharding_is_typed_and_prints_as_it_was_written(text, wanted):
    assert read_sharding(text) == wanted == read_sharding(str(wanted))
    assert str(read_sharding(text)) == text


def test_shardy_spells_the_same_value():
    text = '#sdy.sharding_per_value<[<@m, [{"y":(2)2, "x"}p1, {?}]>, <mesh<["a"=2]>, [{"a"}]>]>'
    first, second = read_shardy(text, {"m": MESH})
    assert first == Sharding.over(MESH, [[Axis("y", 2, 2), "x"], []])
    assert np.reshape(first.devices, first.tiles)[:, 0].tolist() == [[0, 2], [4, 6], [1, 3], [5, 7]]
    assert second == Sharding.tiled([0, 1])


def test_a_built_sharding_survives_its_text():
    b, sharding = ir.Builder(), Sharding.over(MESH, [["y"]])
    built = b.module(b.op("negate", b.parameter("f32[8]"), sharding=sharding))
    for module in (built, ir.parse(str(built))):
        ir.verify(module)
        assert module.entry.root.shardings == [sharding]
    assert ir.parse(str(built)).num_partitions == 8


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("{devices=[2]0,0}", "distinct devices"),
        ("{devices=[3]<=[2]}", "as many"),
        ("{tiled}", "unknown sharding 'tiled'"),
        ("{mesh['x'=2] [{'z'}]}", "no axis 'z'"),
        ("{mesh['x'=2] [{'x','x'}]}", "axes overlap"),
        ("{mesh['x'=0] [{'x'}]}", "axes overlap, or do not fit"),
    ],
)
def test_a_bad_sharding_is_explained(text, reason):
    with pytest.raises(ir.VerifyError, match=f"2:1: %y .*{reason}"):
        ir.verify(ir.parse(f"x = f32[6] parameter(0)\ny = f32[6] negate(x), sharding={text}"))
