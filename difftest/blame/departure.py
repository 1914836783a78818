"""Finds where two modules that should agree first differ."""

import itertools
from contextlib import suppress

from ...ir import HloError, InputError, Instruction, Module
from ..backends.base import Backend
from ..evidence.expectation import Expectation
from ..evidence.measures import error_of
from ..evidence.partitioned import Partitioned, joined
from ..transform.pairing import paired
from ..transform.surgery import entry_values, returning, without_calls

_FAR = 0.05


def first_departure(expected: Expectation, backend: Backend, subject: Module) -> Instruction | None:
    """Walk back from the result through the values whose counterparts are far from them.

    A partial sum is far from its whole too, but the walk stops at the right value that follows it.
    """
    if expected.is_large:
        return None
    whole, local = without_calls(expected.module), without_calls(subject)
    pairs = {op: x for op, x in paired(whole.entry, local.entry).items() if op.shape.is_array}
    device_args = expected.device_args
    try:
        if isinstance(backend, Partitioned):
            backend, device_args = backend.inner, backend.shards(device_args)
        values = backend.run(returning(local, list(pairs.values())), device_args)
        right = entry_values(whole, expected.device_args)
    except HloError:
        return None
    is_far: dict[Instruction, bool] = {}
    for n, (op, other) in enumerate(pairs.items()):
        with suppress(InputError):  # The counterpart is not a shard of this value.
            got = [own[n] for own in values]
            got = joined(other, op, got) if len(got) > len(right) else got
            errors = map(error_of, got, itertools.cycle(own[op] for own in right))
            is_far[op] = other.shape.type is op.shape.type and max(errors) > _FAR
    reached, first = {whole.entry.root}, None
    for op in reversed(whole.entry.instructions):
        if op in reached and is_far.get(op, True):
            reached.update(op.operands)
            first = op if op in is_far else first
    return first
