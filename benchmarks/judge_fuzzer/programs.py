"""Draws the program of a trial, with ordinary arguments for it."""

from functools import cache
from typing import NamedTuple

import numpy as np

from hlocheck import corpus, ir, ref
from hlocheck.corpus.runner import BUNDLED
from hlocheck.difftest.generate.draft import MOTIFS
from hlocheck.difftest.generate.recipe import numbered_example
from hlocheck.difftest.generate.swarm import Scope
from hlocheck.ir.values import checked_arguments, flatten

FAMILIES = {"generated": 30, "motif": 25, "model": 20, "net": 25}
_TYPES = ("f32", "bf16", "f16")
_MOST_ELEMENTS = 1024
_MOST_INSTRUCTIONS = 250
_ONLY_IN_F32 = ("cg_solver",)
"""In a narrow type it does not converge, and one trial then costs as much as a hundred others."""


class Program(NamedTuple):
    family: str
    name: str
    module: ir.Module
    """It was parsed from text, so each instruction has a location of its own."""
    device_args: list


def _generated(source, scope):
    seed = source.getrandbits(32)
    module, args = numbered_example(seed, 0, scope)
    return f"seed {seed}", ir.parse(str(module)), list(args) if scope.devices > 1 else [args]


@cache
def _models():
    paths = sorted((BUNDLED / "models").glob("*.hlo"))
    cases = ((path.stem, corpus.load_case(path)) for path in paths)
    return [x for x in cases if len(list(x[1].module.entry.walk())) <= _MOST_INSTRUCTIONS]


def _count_finite(result):
    return sum(np.isfinite(x.astype(complex)).sum() for x in flatten(result))


@cache
def _model(number, type_name):
    """A bundled model with this type for f32, or as it is if it does not work in that type."""
    (name, case), dtype = _models()[number], ir.element_type(type_name).dtype
    given = case.device_args[0]
    if name in _ONLY_IN_F32:
        return name, case.module, [given]
    try:
        module = ir.parse(str(case.module).replace("f32[", f"{type_name}["))
        args = [x.astype(dtype) if x.dtype == np.float32 else x for x in given]
        with ir.limits(max_loop_trips=300):
            if _count_finite(ref.run(module, *args)) >= _count_finite(ref.run(case.module, *given)):
                return f"{name} {type_name}", module, [args]
    except (ir.HloError, TypeError):
        pass
    return name, case.module, [given]


def draw_program(source, families):
    (family,) = source.choices(families, [FAMILIES[name] for name in families])
    type_name = source.choice(_TYPES)
    if family == "generated":
        devices = source.choices([1, 2], [9, 1])[0]
        name, module, device_args = _generated(source, Scope(devices, None, None, _MOST_ELEMENTS))
    elif family == "motif":
        scope = Scope(1, tuple(MOTIFS), (type_name,), _MOST_ELEMENTS, 0)
        name, module, device_args = _generated(source, scope)
    elif family == "model":
        name, module, device_args = _model(source.randrange(len(_models())), type_name)
    else:
        from .nets import draw_net  # Only this family needs JAX.

        name, module, args = draw_net(source, type_name)
        device_args = [args]
    return Program(family, name, module, [checked_arguments(module, x) for x in device_args])
