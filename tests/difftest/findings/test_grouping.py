"""Which findings are one fault. The pairs follow real findings of XLA and IREE."""

import itertools
from dataclasses import replace

import pytest

from hlocheck import ir
from hlocheck.difftest.findings.causes import Instance, grouped
from hlocheck.difftest.findings.legacy import symptoms_in
from hlocheck.difftest.findings.records import Finding
from hlocheck.difftest.process.supervisor import death

SEGV, FPE = "the process died (SIGSEGV)", "the process died (SIGFPE)"
BAD_SHAPE = "JaxRuntimeError: INTERNAL: Expected shape {}, actual shape is {}:\n\nFailed after {}"


def found(text, failure="wrong result", said="", **facts):
    module = ir.parse(text.replace("; ", "\n"))
    finding = Finding(failure, [], 0, None, f"heading\n{said}", f"{hash(text + said)}.hlo", "")
    facts = {"backend": "xla", **symptoms_in(failure, said), **facts}
    return Instance.of(Finding(**{**vars(finding), **facts}), module)


def unary(opcode, element="f32", *rest, **facts):
    return found(f"x = {element}[2] parameter(0); y = {opcode}(x)", *rest, **facts)


def sliced(index, times=1, *rest, **facts):
    text = f"x0 = f32[4] parameter(0); i = {index}[] parameter(1)"
    for n in range(times):
        text += f"; x{n + 1} = dynamic-slice(x{n}, i), dynamic_slice_sizes={{2}}"
    return found(text, *rest, **facts)


def gathered(index, **facts):
    text = (
        f"x = f32[4] parameter(0); i = {index}[2] parameter(1); y = gather(x, i), offset_dims={{}}, "
        "collapsed_slice_dims={0}, start_index_map={0}, index_vector_dim=1, slice_sizes={1}"
    )
    return found(text, **facts)


def crashed(said):
    return unary("negate", "f32", "crash", said)


def split(op, nature):
    text = "x = f32[2] parameter(0), sharding={devices=[2]0,1}"
    return found(f"HloModule m, num_partitions=2; ENTRY e {{; {text}; y = {op}; }}", nature=nature)


MAXIMUM = "to_apply={ a = f32[] parameter(0); b = f32[] parameter(1); c = maximum(a, b) }"
ONE_FAULT = {
    "zeros that lose their sign between devices": [
        split(op, "sign of zero") for op in ("negate(x)", "reverse(x), dimensions={0}")
    ],
    "a maximum over devices": [
        split(f"f32[] parameter(1); z = reduce(x, y), dimensions={{0}}, {MAXIMUM}", "lost NaN"),
        found(f"x = f32[2] parameter(0); y = f32[2] all-reduce(x), {MAXIMUM}", nature="lost NaN"),
    ],
    "more ops": [unary("sign"), found("x = f32[2] parameter(0); y = abs(x); z = sign(y)")],
    "other types": [unary("abs", also_fails_as=["s32"]), unary("abs", "s8")],
    "one general finding joins two": [
        found("x = f32[2] parameter(0); y = abs(x); z = sign(y)"),
        found("x = f32[2] parameter(0); y = tanh(x); z = sign(y)"),
        unary("sign"),
    ],
    "ops after the culprit": [
        found(
            f"c = f32[] constant(1); y = {opcode}(c)",
            said="the first wrong instruction is %c = f32[] constant",
        )
        for opcode in ("abs", "tanh")
    ],
    "a bad index": [sliced("s32"), sliced("u8", 1, "crash", SEGV)],
    "a pass named for the op": [
        unary("abs", element, passes=["abs_expander"]) for element in ("f32", "s32")
    ],
    "shared code": [unary(opcode, "c64", "crash", SEGV) for opcode in ("sine", "tanh")],
    "shared code, behind a move": [
        unary("sine", "c64", "crash", SEGV),
        found(
            "x = c64[2] parameter(0); y = reverse(x), dimensions={0}; z = cosh(y)", "crash", SEGV
        ),
    ],
    "what a backend logs as it starts": [
        crashed(str(death(-11, log)))
        for log in (
            "",
            "No plugin:\nTraceback (most recent call last):\n  File x\nAssertionError\n",
        )
    ],
    "a convert that serves another op": [
        found(f"x = c64[2] parameter(0); y = s32[2] convert(x){rest}", "crash", SEGV)
        for rest in ("", "; z = reverse(y), dimensions={0}")
    ],
    "a spoilt heap": [
        crashed(SEGV),
        crashed("the process died (SIGABRT): malloc(): corrupted top size"),
        crashed("the process died (SIGABRT): free(): invalid pointer"),
    ],
    "two ops of a rare type": [unary(opcode, "f8e3m4") for opcode in ("floor", "ceil")],
    "a pass for each type": [
        unary("floor", element, passes=[f"normalization-{element}"]) for element in ("f16", "bf16")
    ],
    "an op that is expanded": [
        sliced("s32", 2, passes=["algsimp"]),
        found(
            "x = f32[4] parameter(0); i = s32[] parameter(1); j = s32[2] parameter(2); "
            "y = dynamic-slice(x, i), dynamic_slice_sizes={3}; z = gather(y, j), offset_dims={}, "
            "collapsed_slice_dims={0}, start_index_map={0}, index_vector_dim=1, slice_sizes={1}",
            passes=["gather_expander", "algsimp"],
        ),
    ],
    "a scatter reads what it updates": [
        sliced("s32", 2, passes=["algsimp"]),
        found(
            "x = f32[4] parameter(0); i = s32[] parameter(1); u = f32[] parameter(2); "
            "y = dynamic-slice(x, i), dynamic_slice_sizes={3}; z = f32[3] scatter(y, i, u), "
            "update_window_dims={}, inserted_window_dims={0}, scatter_dims_to_operand_dims={0}, "
            "index_vector_dim=0, to_apply={ a = f32[] parameter(0); b = f32[] parameter(1) }",
            passes=["scatter_expander", "algsimp"],
        ),
    ],
    "unsigned indices in one pass": [
        sliced("u64", passes=["folding"]),
        gathered("u64", passes=["folding"]),
    ],
    "the starts of a slice and of an update": [
        sliced("u8"),
        found("x = f32[4] parameter(0); i = u8[] parameter(1); y = dynamic-update-slice(x, x, i)"),
    ],
    "two ways to a dynamic size": [
        found(f"x = f32[4] parameter(0); n = s32[] parameter(1); d = f32[<=4] {sizing}; y = abs(d)")
        for sizing in ("set-dimension-size(x, n), dimensions={0}", "dynamic-reshape(x, n)")
    ],
    "two ops that show a wrong size": [
        found(
            "x = f32[4] parameter(0); n = s32[] parameter(1); "
            f"d = f32[<=4] set-dimension-size(x, n), dimensions={{0}}; y = abs(d); z = {shown}"
        )
        for shown in (
            '(f32[4], s32[]) custom-call(y), custom_call_target="PadToStatic"',
            "f32[] dot(y, x), lhs_contracting_dims={0}, rhs_contracting_dims={0}",
        )
    ],
    "a library's maximum, as an op and as a reducer": [
        found(
            f"x = f32[999] parameter(0); i = f32[] parameter(1); y = {text}",
            passes=["library"],
        )
        for text in (
            "reduce(x, i), dimensions={0}, "
            "to_apply={ a = f32[] parameter(0); b = f32[] parameter(1); c = minimum(a, b) }",
            "abs(x); z = maximum(x, y)",
        )
    ],
    "shapes in a message": [
        crashed(BAD_SHAPE.format("u4[1,8]", "u4[2]{0}", "simplification")),
        crashed(BAD_SHAPE.format("s2[]", "f32[1,1,4]", "simplification")),
    ],
    "paths and directions in a message": [
        crashed("the process died (SIGABRT): xla/hlo/evaluator.cc:170] unhandled: .GE.C64"),
        crashed("the process died (SIGABRT): external/xla+/evaluator.cc:98] unhandled: .LT.C128"),
    ],
}
TWO_FAULTS = {
    "a zero's sign, and a wrong value after more ops": [
        split("negate(x)", "sign of zero"),
        split("abs(x); z = negate(y)", ""),
    ],
    "zeros on one device": [unary(opcode, nature="sign of zero") for opcode in ("sign", "negate")],
    "ops": [unary("sign"), unary("abs")],
    "a dot's algorithm, and its type": [
        found(
            f"x = {element}[2] parameter(0); y = f32[] dot(x, x), "
            f"lhs_contracting_dims={{0}}, rhs_contracting_dims={{0}}{rest}"
        )
        for element, rest in [("f32", ", algorithm=dot_bf16_bf16_f32_x6"), ("f16", "")]
    ],
    "converts": [
        found(f"x = s32[2] parameter(0); y = {element}[2] convert(x)") for element in ("bf16", "s4")
    ],
    "kinds of number": [unary("sign"), unary("sign", "s32")],
    "passes": [unary("sign", passes=["algsimp"]), unary("sign", "f64", passes=["fusion"])],
    "an odd type, and a chain": [sliced("u8"), sliced("s32", 2, passes=["algsimp"])],
    "signed and unsigned indices": [
        sliced("u8", passes=["folding"]),
        gathered("s8", passes=["folding"]),
    ],
    "signals": [unary("abs", "f32", "crash", SEGV), unary("abs", "f32", "crash", FPE)],
    "a spoilt heap in other ops": [
        crashed("the process died (SIGABRT): malloc(): corrupted top size"),
        sliced("s32", 1, "crash", "the process died (SIGABRT): malloc(): corrupted top size"),
    ],
    "two rare types": [unary("floor", "f8e3m4"), unary("ceil", "f8e5m2")],
    "two lines of one version": [
        unary("abs", "f32", "crash", f"emitter.cc:{line}] Check failed: ok", device="1.0")
        for line in (120, 977)
    ],
    "one pass, and other ops": [unary(x, passes=["algsimp"]) for x in ("sign", "abs")],
    "backends": [unary("sign", backend="xla"), unary("sign", "f64", backend="iree")],
    "the passes that broke a module": [
        crashed(BAD_SHAPE.format("u4[1]", "u4[2]", name)) for name in ("simplification", "expander")
    ],
}


@pytest.mark.parametrize("name", [*ONE_FAULT, *TWO_FAULTS])
def test_grouping_in_any_order(name):
    for examples in itertools.permutations((ONE_FAULT | TWO_FAULTS)[name]):
        # Names break ties, so they take each order too.
        examples = [
            replace(e, finding=replace(e.finding, file=f"{n}.hlo")) for n, e in enumerate(examples)
        ]
        assert len(grouped(examples)) == (1 if name in ONE_FAULT else 2)


def test_a_version_that_cures_one_finding_and_not_another_tells_them_apart():
    examples = ONE_FAULT["more ops"]
    first, second = (example.finding.name for example in examples)
    assert len(grouped(examples, is_cured={first: True, second: False})) == 2
    assert len(grouped(examples, is_cured={first: True})) == 1
