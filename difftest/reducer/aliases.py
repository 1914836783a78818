"""An edit drops a module's input-output aliases. This puts them back, for faults that need them."""

from ...ir import Instruction, Module
from ..transform.shardings import with_header


def _results(module: Module) -> dict[tuple[int, ...], Instruction]:
    root = module.entry.root
    return {(n,): x for n, x in enumerate(root.operands)} if root.opcode == "tuple" else {(): root}


def with_aliases_of(old: Module, new: Module) -> Module | None:
    """Restore the aliases whose parameter and result both remain, or return None if none do.

    A result is recognised by its name or, if it has been replaced, by its position.
    """
    before, after = _results(old), _results(new)
    places = {op.name: place for place, op in after.items()}
    numbers = {op.name: n for n, op in enumerate(new.entry.parameters)}
    kept = {}
    for alias in old.attributes.get("input_output_alias", ()):
        number, place = numbers.get(old.entry.parameters[alias.parameter].name), alias.output
        if place in before and (len(before) != len(after) or place not in after):
            place = places.get(before[place].name)
        if number is None or place is None or alias.path or place not in after:
            continue
        if after[place].shape == new.entry.parameters[number].shape:
            kept[place] = alias._replace(output=place, parameter=number)
    return with_header(new, input_output_alias=tuple(kept.values())) if kept else None
