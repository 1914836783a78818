"""Prints modules as HLO text that XLA's parser accepts."""

from collections.abc import Mapping
from typing import Any

from ..attributes import CALLEE_LISTS, CALLEES, CODECS
from ..module import Computation, Instruction, Module
from ..types import PRED
from .literals import literal_text

_IN_PARENTHESES = {"parameter": "number", "constant": "value"}


def module_text(module: Module) -> str:
    names = _unique_names(module.computations)
    blocks = [f"HloModule {module.name}{_attributes(module.attributes, names)}"]
    if module.stack_frames:
        blocks.append(module.stack_frames)
    for computation in module.computations:
        lines = [f"{'ENTRY ' if computation is module.entry else ''}%{names[computation]} {{"]
        lines += [
            f"  {'ROOT ' if i is computation.root else ''}{instruction_text(i, names)}"
            for i in computation.instructions
        ]
        blocks.append("\n".join([*lines, "}" + _attributes(computation.attributes, names)]))
    return "\n\n".join(blocks) + "\n"


def instruction_text(op: Instruction, names: Mapping[Computation, str] | None = None) -> str:
    inside = _IN_PARENTHESES.get(op.opcode)
    if inside == "value":
        arguments = literal_text(op.attr("value"), op.shape)
    else:
        arguments = op.attr(inside) if inside else ", ".join(f"%{o.name}" for o in op.operands)
    shown = {k: v for k, v in op.attributes.items() if k not in (inside, "callback")}
    listed = shown.get("branch_computations", ())
    if len(listed) == 2 and op.operands and op.operands[0].shape.type is PRED:
        del shown["branch_computations"]  # XLA reads that spelling only after an index.
        shown = {"true_computation": listed[0], "false_computation": listed[1], **shown}
    rest = _attributes(shown, names or {})
    return f"%{op.name} = {op.shape.text()} {op.opcode}({arguments}){rest}"


def _unique_names(computations: tuple[Computation, ...]) -> dict[Computation, str]:
    """Give each computation its own name, since those that were built apart may share one."""
    names: dict[Computation, str] = {}
    taken = {c.name for c in computations}
    first = {c.name: c for c in reversed(computations)}
    for computation in computations:
        name, n = computation.name, len(names)
        while first[computation.name] is not computation and name in taken:
            name, n = f"{computation.name}.{n}", n + 1
        taken.add(name)
        names[computation] = name
    return names


def _attributes(attributes: Mapping[str, Any], names: Mapping[Computation, str]) -> str:
    def text(key: str, value: Any) -> str:
        if key in CODECS:
            return CODECS[key].write(value)
        if key in CALLEES:
            return f"%{names.get(value, value.name)}"
        if key in CALLEE_LISTS:
            return f"{{{', '.join(text('calls', callee) for callee in value)}}}"
        if key == "entry_computation_layout":
            return f"{{({', '.join(s.text() for s in value[0])})->{value[1].text()}}}"
        return str(value)

    # A scalar's padding has no spelling.
    return "".join(f", {k}={t}" for k, v in attributes.items() if (t := text(k, v)))


Module.printer = module_text
