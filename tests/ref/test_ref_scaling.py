"""The reference's ways round quadratic work give what the plain ways do."""

import numpy as np
import pytest
from support import bundled, hlo

from hlocheck import ref
from hlocheck.ref.in_place import updated_elements
from hlocheck.ref.scalar import is_lanewise

UPDATE = "s32[20] dynamic-update-slice({}, one, i)"
CALLED = "to_apply={{ a = s32[20] parameter(0)\nb = s32[1] parameter(1)\nj = s32[] parameter(2)\nc = s32[20] {} }}"


@pytest.mark.parametrize(
    ("first", "second", "in_place"),
    [
        (UPDATE.format("x"), "copy(y)", [1]),
        (UPDATE.format(UPDATE.format("x")), UPDATE.format("y"), [1, 2]),
        ("call(x, one, i), " + CALLED.format("dynamic-update-slice(a, b, j)"), "copy(y)", [1]),
        ("call(x, one, i), " + CALLED.format("copy(a)"), "copy(y)", []),
        (UPDATE.format("x"), "copy(x)", []),
        (UPDATE.format("x"), "get-tuple-element(p), index=1", []),
        (UPDATE.format("y"), "copy(x)", []),
        (UPDATE.format("x"), "copy(u)", []),
    ],
)
def test_a_loop_updates_in_place_only_what_nothing_else_sees(first, second, in_place):
    state = "p = (s32[], s32[20], s32[20]) parameter(0)\ni = s32[] get-tuple-element(p), index=0"
    module = hlo(f"""{state}
    r = while(p), condition={{ {state}\nc = pred[] compare(i, s32[] constant(20)), direction=LT }},
    body={{ {state}
      x = s32[20] get-tuple-element(p), index=1
      y = s32[20] get-tuple-element(p), index=2
      one = s32[1] reshape(i)
      u = {first}
      v = {second}
      t = tuple(s32[] add(i, s32[] constant(1)), u, v) }}""")
    start = np.int32(0), np.full(20, -1, np.int32), np.full(20, -2, np.int32)
    assert updated_elements(module.entry.root) == in_place
    # Tracing keeps every value, so it never updates in place.
    np.testing.assert_equal(ref.run(module, start), ref.trace(module, start)["r"])
    assert (start[1].tolist(), start[2].tolist()) == ([-1] * 20, [-2] * 20)


@pytest.mark.parametrize(("padding", "kept"), [("1499_0", "first"), ("0_1499", "last")])
def test_a_long_running_total_keeps_its_elements_order(padding, kept):
    a, b = "ab" if kept == "first" else "ba"
    reducer = f"a = s32[] parameter(0)\nb = s32[] parameter(1)\nc = pred[] compare({a}, s32[] constant(0)), direction=NE"
    module = hlo(f"""x = s32[1500] parameter(0)
    r = s32[1500] reduce-window(x, s32[] constant(0)), window={{size=1500 pad={padding}}},
    to_apply={{ {reducer}\nr = s32[] select(c, {a}, {b}) }}""")
    x = np.zeros(1500, np.int32)
    x[[3, 700, 1400]] = 5, 6, 7
    expected = [0] * 3 + [5] * 1497 if kept == "first" else [7] * 1401 + [0] * 99
    assert ref.run(module, x).tolist() == expected


def test_a_comparator_that_xla_has_optimised_runs_on_whole_arrays():
    sorts = [
        op for op in bundled("optimized/sort_argsort").module.entry.walk() if op.opcode == "sort"
    ]
    assert any(op.opcode == "bitcast" for sort in sorts for op in sort.attr("to_apply").walk())
    assert all(is_lanewise(sort.attr("to_apply")) for sort in sorts)
