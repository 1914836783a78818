"""The Hypothesis strategies that the library offers."""

import os
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from hypothesis import reject
from hypothesis.strategies import SearchStrategy

from ...ir import ElementType, InputError, Module, Shape
from ...ir.values import flatten
from ..inputs.arguments import DENSE_STYLES, EXACT_STYLES, make_inputs
from ..inputs.modules import as_module
from ..inputs.roles import Role, role_of
from .arrays import draw_array, draw_indices
from .choices import Choices, T
from .draft import MOTIFS, Draft
from .engine import ChoiceStrategy
from .example import Example
from .guidance import Guidance
from .mutation import NoMutantError, Original, draw_mutant, require_mutants
from .recipe import MOST_STEPS, draw_module, validate
from .sharded import draw_sharded
from .swarm import ANY, SIMULATED_ELEMENTS, Scope, draw_swarm
from .usage import RARE_SHARE

_SEEDS = 1 << 16
Names = Collection[str] | None


def _strategy(make: Callable[[Choices], T], name: str, **given: object) -> SearchStrategy[T]:
    arguments = ", ".join(f"{key}={value!r}" for key, value in given.items() if value is not None)
    return ChoiceStrategy(make, f"{name}({arguments})")


def _scope(devices: int, ops: Names, types: Names, max_elements: int, rare: float) -> Scope:
    ops, types = ([x] if isinstance(x, str) else x for x in (ops, types))
    scope = Scope(devices, tuple(ops or ()), tuple(map(str, types or ())), max_elements, rare)
    validate(scope)
    return scope


def _draft(choices: Choices, scope: Scope) -> Draft:
    return Draft(draw_swarm(choices, scope, Guidance(), MOTIFS), choices)


def modules(
    *,
    devices: int = 1,
    ops: Names = None,
    types: Names = None,
    max_steps: int = MOST_STEPS,
    max_elements: int = SIMULATED_ELEMENTS,
    rare: float = RARE_SHARE,
    sharded: bool = False,
) -> SearchStrategy[Example]:
    """Valid modules with their arguments.

    `ops` and `types` name what the steps are to be about; others appear where operands need repair.
    No array has more than `max_elements` elements. `rare` is the share of the modules that may have
    types and ops which programs seldom use. With `sharded`, they are of global arrays, with
    shardings over 4 devices unless `devices` is more than 1.
    """
    scope = _scope(devices, ops, types, max_elements, rare)
    scope = (
        scope._replace(devices=devices if devices > 1 else 4, sharded=True) if sharded else scope
    )
    draw = draw_sharded if sharded else draw_module
    if max_steps < 1:
        raise InputError(f"max_steps must be at least 1, not {max_steps}")
    return _strategy(
        lambda choices: draw(choices, scope, max_steps=max_steps).example(),
        "modules",
        ops=ops,
        types=types,
    )


def element_types(*, kinds: Names = None, rare: float = RARE_SHARE) -> SearchStrategy[ElementType]:
    """The types of arrays, which shrink to f32. The kinds are pred, signed, unsigned, float and
    complex."""
    scope, wanted = _scope(1, None, None, 1, rare), [kinds] if isinstance(kinds, str) else kinds
    for kind in set(wanted or ()) - set(ANY.split()):
        raise InputError(f"there is no kind {kind!r}; there are {ANY.replace(' ', ', ')}")
    return _strategy(
        lambda choices: _draft(choices, scope).element(" ".join(wanted or [ANY])),
        "element_types",
        kinds=kinds,
    )


def shapes(
    *,
    types: Names = None,
    min_rank: int = 0,
    max_rank: int = 4,
    max_elements: int = SIMULATED_ELEMENTS,
    rare: float = RARE_SHARE,
) -> SearchStrategy[Shape]:
    """The shapes of arrays, often with equal sizes, or sizes at which compilers change method."""
    scope = _scope(1, None, types, max_elements, rare)
    if not 0 <= min_rank <= max_rank:
        raise InputError(f"no rank is from {min_rank} to {max_rank}")

    def draw(choices: Choices) -> Shape:
        d = _draft(choices, scope)
        return Shape(d.element(), d.dims(d.integer(min_rank, max_rank)))

    return _strategy(draw, "shapes", types=types)


def _argument(choices: Choices, leaf: Shape, role: Role, made_up: Any, special: bool) -> Any:
    """Draws any value, unless the module promises something of it or a loop's end needs it."""
    is_whole = leaf.is_array and not (leaf.type.is_float or leaf.type.is_complex)
    if not leaf.is_array or role.distinct or role.ascending or role.solved or role.counts_up:
        return made_up
    if role.is_clamped and leaf.type.is_integer:
        return draw_indices(choices, leaf, max(0, (role.limit or 0) - 1))
    if is_whole and role.limit is not None:
        return made_up
    return draw_array(choices, leaf, special)


def arguments(
    module: Module | str | os.PathLike[str], *, special: bool = True
) -> SearchStrategy[tuple[Any, ...]]:
    """Arguments for a module, its text or its path; for a per-device program, a tuple for each.

    `special` lets in NaNs, infinities, signed zeros, rounding ties and the ends of each type.
    """
    loaded = as_module(module)
    make_inputs(loaded)  # This refuses a module that cannot be run.
    parameters = loaded.entry.parameters
    roles = [[role_of(loaded, p, n) for n in range(len(p.shape.leaves()))] for p in parameters]
    has_loop = any(op.opcode == "while" for op in loaded.entry.walk())

    def for_device(choices: Choices, made_up: tuple[Any, ...], is_shared: bool) -> tuple[Any, ...]:
        def argument(leaf: Shape, role: Role, own: Any) -> Any:
            # A scalar may count a loop's trips, or pick a branch on which devices must agree.
            may_steer = leaf.is_scalar and (has_loop or is_shared)
            is_special = special and choices.odds.random() < 0.45
            return own if may_steer else _argument(choices, leaf, role, own, is_special)

        return tuple(
            p.shape.nest(map(argument, p.shape.leaves(), own_roles, flatten(own)))
            for p, own_roles, own in zip(parameters, roles, made_up, strict=True)
        )

    def draw(choices: Choices) -> tuple[Any, ...]:
        style = choices.pick((EXACT_STYLES[0], *DENSE_STYLES))
        made_up = make_inputs(loaded, choices.below(_SEEDS), style=style)
        drawn = tuple(map(partial(for_device, choices, is_shared=len(made_up) > 1), made_up))
        return drawn if drawn[1:] else drawn[0]

    return _strategy(draw, "arguments", module=loaded.name)


def mutants(
    module: Module | str | os.PathLike[str],
    *,
    ops: Names = None,
    types: Names = None,
    max_elements: int = SIMULATED_ELEMENTS,
    rare: float = RARE_SHARE,
) -> SearchStrategy[Example]:
    """Edited parts of a module, its text or its path, with their arguments.

    `ops` and `types` are for what the edits bring in.
    """
    original, scope = Original(as_module(module)), _scope(1, ops, types, max_elements, rare)
    require_mutants([original], scope)

    def draw(choices: Choices) -> Example:
        try:
            return draw_mutant(choices, original, scope).example()
        except NoMutantError:
            reject()

    return _strategy(draw, "mutants", module=original.module.name)
