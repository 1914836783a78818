"""Damaged and hostile modules get an error with its line, and their text never becomes code."""

import re

import fuzz_parsers
import numpy as np
import pytest
from support import hlo

from hlocheck import gpu, ir, ref
from tests.ir.readers.test_files import hlocheck

START = "HloModule m\nENTRY e {\n  x = f32[2] parameter(0)\n"


@pytest.mark.parametrize("command", ["run", "diff"])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        (" \n", "2:1: expected a computation"),
        (START + "  y = f32[2] add(x,", "4:20: expected an operand, found the end"),
        (START + "  y = f32[2] tahn(x)\n}", "4:14: unknown opcode 'tahn'; did you mean 'tan"),
        (START + "  y = f32[2] negate(y)\n}", "4:21: %y is not defined before this use"),
        (START + "  y = f32[2] negate(z)\n  z = f32[2] negate(y)\n}", "4:21: %z is not defined"),
        (START + "  y = f32[2] call(x), to_apply=e\n}", "4:32: computation e is not defined"),
        (START + "  y = f32[3] negate(x)\n}", "4:3: %y (negate): the result must be f32[2]"),
        (START + "  y = f32[99] constant({...})\n}", "4:3: constant %y was printed as {...}"),
        (START + f"  y = f32[{10**12},{10**12},0] parameter(1)\n}}", "4:7: this shape's size overflows"),
        (START + f"  y = f32[1] slice(x), slice={{[0:1:{10**30}]}}\n}}", "4:30: slice must be"),
    ],
)  # fmt: skip
def test_a_bad_module_gets_its_line_and_status_2(command, text, message):
    status, output = hlocheck(command, "-", stdin=text)
    assert status == 2
    assert f"<stdin>:{message}" in output


@pytest.mark.parametrize(
    "call",
    [
        'f32[<=4] custom-call(x, n), custom_call_target="SliceToDynamic"',
        'f32[<=4] custom-call(x), custom_call_target="SliceToDynamic"',
        'f32[4] custom-call(x), custom_call_target="PadToStatic"',
    ],
)
def test_dynamic_sizes_are_one_s32_for_each_dimension(call):
    text = f"x = f32[4] parameter(0)\nn = f32[] parameter(1)\nr = {call}"
    status, output = hlocheck("verify", "-", stdin=text)
    assert status == 2 and "an s32[] for each dimension" in output


@pytest.mark.parametrize(("target", "count"), [("ref", 2500), ("gpu", 300), ("ptx", 200)])
def test_mutants_raise_only_our_errors(target, count):
    outcomes, escapes = fuzz_parsers.fuzz(target, count)
    assert escapes == {}
    assert count // 50 < outcomes["accepted"] < count // 2


MANY = 200_000
SLOW_IF_QUADRATIC = {
    "escaped quotes": "x = f32[] parameter(0), a=//\n" + '\\"' * MANY,
    "escaped quotes in braces": "x = f32[] parameter(0), a={" + '\\"' * MANY,
    "comments": "/* " * MANY,
    "spaces in a shape": "x = f32[" + " " * MANY + "a] parameter(0)",
    "spaces in a sharding": "x = f32[] parameter(0), sharding={" + " " * MANY + "no}",
    "a long word": "x = f32[] " + "a" * MANY + "(y)",
    "fences": "```\n" * MANY,
}


@pytest.mark.parametrize("kind", SLOW_IF_QUADRATIC)
def test_long_nonsense_gets_a_short_message(kind):
    with pytest.raises(ir.HloError) as caught:
        ir.verify(ir.parse(SLOW_IF_QUADRATIC[kind]))
    assert len(str(caught.value)) < 2100


def test_sizes_that_cost_nothing_take_no_time():
    huge = 10**12
    window = f"window={{size={huge} pad={huge - 1}_0}}, to_apply={{add s32}}"
    module = hlo(
        f"x = s32[3] parameter(0)\nr = s32[3] reduce-window(x, s32[] constant(0)), {window}"
    )
    assert ref.run(module, np.int32([1, 2, 4])).tolist() == [1, 3, 7]
    assert f"f32[{huge},0] constant({{}})" in str(hlo(f"c = f32[{huge},0] constant({{}})"))


def test_more_dimensions_than_numpy_has_are_unsupported():
    assert hlocheck("run", "-", stdin=f"x = f32[{','.join('1' * 65)}] parameter(0)")[0] == 3


def test_names_and_metadata_reach_neither_cuda_nor_a_path(tmp_path):
    payload = r"*/ \n#error PLANTED \" ../../PLANTED $(PLANTED)"
    extras = f'metadata={{op_name="{payload}" source_file="{payload}"}}, backend_config="{payload}"'
    module = ir.parse(f"""HloModule a..PLANTED
    int.PLANTED {{
      a = f32[] parameter(0)
      b = f32[] parameter(1)
      return--PLANTED = f32[] add(a, b), {extras}
    }}
    ENTRY PLANTED {{
      PLANTED.. = f32[4,64] parameter(0), {extras}
      e-PLANTED = f32[4,64] exponential(PLANTED..), {extras}
      r.PLANTED = f32[4] reduce(e-PLANTED, f32[] constant(0)), dimensions={{1}}, to_apply=int.PLANTED, {extras}
    }}""")
    gpu.compile(module).dump(tmp_path / "a" / "b")
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {path.parent for path in files} == {tmp_path / "a" / "b"}
    assert all(re.fullmatch(r"[a-z0-9_.\-]+", path.name) for path in files)
    code = [path.read_text() for path in files if path.suffix in (".cu", ".ptx")]
    assert code
    assert not any("PLANTED" in text for text in code)
