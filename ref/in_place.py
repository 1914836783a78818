"""Finds the arrays that a loop may update in place.

A loop that stacks its results would otherwise copy the whole stack on every trip.
"""

from ..ir import Computation, Instruction


def _only_use(computation: Computation, value: Instruction) -> Instruction | None:
    users = computation.users[value]
    is_alone = len(users) == 1 and users[0].operands.count(value) == 1
    return users[0] if is_alone and value is not computation.root else None


def _is_update_of(op: Instruction, value: Instruction) -> bool:
    """Say whether `op` is `value` with some slices replaced, and nothing else reads that value."""
    if op.opcode == "dynamic-update-slice":
        return op.operands[0] is value and not op.shape.is_dynamic and not value.shape.is_dynamic
    if op.opcode not in ("call", "fusion"):
        return False
    callee = op.called[0]
    parameter = callee.parameters[op.operands.index(value)]
    return _last_update(callee, parameter) is callee.root is not parameter


def _last_update(computation: Computation, value: Instruction) -> Instruction:
    while (user := _only_use(computation, value)) and _is_update_of(user, value):
        value = user
    return value


def _readers(computation: Computation) -> dict[int, list[Instruction]] | None:
    """Return the readers of each element of the state, unless something takes the state whole."""
    readers: dict[int, list[Instruction]] = {}
    for user in computation.users[computation.parameters[0]]:
        if user.opcode != "get-tuple-element":
            return None
        readers.setdefault(user.attr("index"), []).append(user)
    return readers


def updated_elements(loop: Instruction) -> list[int]:
    """Return the elements of a loop's state that may be updated in place.

    After one trip each of them is a copy, which only its next update can see.
    """
    body = loop.attr("body")
    in_body, in_condition = _readers(body), _readers(loop.attr("condition"))
    if in_body is None or in_condition is None or body.root.opcode != "tuple":
        return []
    found = []
    for index, (first, *others) in in_body.items():
        last = _last_update(body, first)
        comes_back = body.root.operands[index] is last and _only_use(body, last) is body.root
        if comes_back and last is not first and not others and index not in in_condition:
            found.append(index)
    return found if not body.users[body.root] else []
