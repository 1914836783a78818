"""Executors that differ from the reference, either honestly or by a planted fault."""

import zlib
from dataclasses import dataclass, field

import numpy as np

from hlocheck import ir
from hlocheck.ir.ops.linalg import dot_axes
from hlocheck.ir.values import checked_arguments, flatten
from hlocheck.ref.interpreter import Interpreter
from hlocheck.ref.numerics import bits_of, convert, widest
from hlocheck.ref.ops.elementwise import DIRECT, TRANSCENDENTAL, arithmetic
from hlocheck.ref.ops.linalg import contract, convolve
from hlocheck.ref.ops.reduction import as_rows, fold_rows
from hlocheck.ref.running import check_runnable, on_devices
from hlocheck.ref.scalar import monoids

F32 = ir.element_type("f32")
_NARROW = ("bf16", "f16")
_FUSIBLE = {*TRANSCENDENTAL, "add", "subtract", "multiply", "divide", "negate", "sqrt", "convert"}


def variations_of(profile):
    """The names of the honest variations that a profile allows."""
    allowed = {
        "order": True,
        "functions": True,
        "fma": not profile.rounds_each_op,
        "excess precision": not profile.rounds_each_op,
        "narrow sums": not profile.sums_narrow_floats_in_f32,
        "tf32": profile.tf32 is not None,
    }
    return [name for name, is_allowed in allowed.items() if is_allowed]


def _working(x):
    return x.astype(np.float64 if x.dtype == np.float64 else np.float32)


def _as_tf32(x):
    rounded = np.asarray((bits_of(x) + np.uint32(0x1000)) & np.uint32(0xFFFFE000)).view(np.float32)
    return np.where(np.isfinite(x) & np.isfinite(rounded), rounded, x)


@dataclass
class VaryingInterpreter(Interpreter):
    """The reference, with some honest variations and at most one fault."""

    profile: object = None
    variations: tuple = ()
    salt: int = 0
    fault: object = None
    _unrounded: dict = field(default_factory=dict)
    """For each instruction, its latest result and the value which that was rounded from."""

    def apply(self, op, operands):
        is_plain = op.shape.type.name in (*_NARROW, "f32", "f64") and op.shape.size > 0
        is_plain = is_plain and not any(x.shape.is_dynamic for x in (op, *op.operands))
        result = self._varied(op, operands) if self.variations and is_plain else None
        result = super().apply(op, operands) if result is None else np.asarray(result)
        if "jitter" in self.variations and is_plain and op.opcode in ("dot", "reduce"):
            result = self._jittered(op, operands, result)
        if self.fault and self.fault.strikes(op):
            return self.fault.spoil(self, op, operands, result)
        return result

    def _choice(self, op, count):
        """A number below `count` that is the same for an instruction in every copy."""
        return zlib.crc32(f"{self.salt} {op.location}".encode()) % count

    def _jittered(self, op, operands, result):
        """Move a sum by up to one rounding of each term. Few orders of a short sum show that."""
        if op.opcode == "reduce" and monoids(op.attr("to_apply")) != ["add"]:
            return result
        sizes = [np.abs(widest(x)) for x in operands]
        if op.opcode == "dot":
            total = contract(op, *sizes)
        else:
            total = sizes[0].sum(op.attr("dimensions")) + sizes[1]
        signs = np.random.default_rng(self._choice(op, 1000)).uniform(-1, 1, result.shape)
        error = signs * total * np.finfo(_working(result).dtype).eps / 2
        return np.asarray(
            convert(widest(result) + np.where(np.isfinite(error), error, 0), op.shape.type)
        )

    def _varied(self, op, operands):
        if not all(x.shape.type.name in (*_NARROW, "f32", "f64") for x in op.operands):
            return None
        if op.opcode == "reduce" and monoids(op.attr("to_apply")) == ["add"]:
            return self._sum(op, *operands) if operands[0].size else None
        if op.opcode in ("dot", "convolution"):
            is_uniform = all(x.shape.type.bits <= max(op.shape.type.bits, 32) for x in op.operands)
            return self._product(op, *operands) if is_uniform and not op.attr("algorithm") else None
        return self._elementwise(op, operands) if op.opcode in _FUSIBLE else None

    def _sum(self, op, x, init):
        rows = as_rows(x, op.attr("dimensions"))
        if "narrow sums" in self.variations and op.shape.type.name in _NARROW:
            (total,) = fold_rows(lambda a, b: [arithmetic("add", op.shape.type, a, b)], [rows])
        elif "order" in self.variations:
            rows, lanes = (
                _working(rows)[..., :: 1 - 2 * self._choice(op, 2)],
                4 ** self._choice(op, 3),
            )
            parts = (rows[..., n::lanes] for n in range(min(lanes, rows.shape[-1])))
            total = sum((np.cumsum(part, -1)[..., -1] for part in parts), rows.dtype.type(-0.0))
        else:
            return None
        return convert(_working(np.asarray(total)) + _working(init), op.shape.type)

    def _product(self, op, lhs, rhs):
        is_f32 = lhs.dtype == rhs.dtype == op.shape.type.dtype == np.float32
        if "tf32" in self.variations and is_f32 and self.profile.tf32(op):
            lhs, rhs = _as_tf32(lhs), _as_tf32(rhs)
        elif "order" not in self.variations:
            return None
        if op.opcode == "convolution":
            return convert(convolve(op, widest(lhs), widest(rhs)), op.shape.type)
        dtype = np.promote_types(np.float32, _working(np.zeros(0, op.shape.type.dtype)).dtype)
        lhs, rhs, axes = lhs.astype(dtype), rhs.astype(dtype), [dot_axes(op, n)[2] for n in (0, 1)]
        if not axes[0] or not lhs.size:
            return convert(contract(op, lhs, rhs), op.shape.type)
        depth = lhs.shape[axes[0][0]]
        order = np.random.default_rng(self._choice(op, 1000)).permutation(depth)
        first, *others = (
            contract(op, lhs.take(part, axes[0][0]), rhs.take(part, axes[1][0]))
            for part in np.array_split(order, min(depth, 1 + self._choice(op, 4)))
        )
        return convert(sum(others, first), op.shape.type)

    def _before_rounding(self, producer, value):
        rounded, unrounded = self._unrounded.get(producer, (None, None))
        return unrounded if rounded is value else value

    def _elementwise(self, op, operands):
        element = op.shape.type
        is_narrow = any(x.shape.type.name in _NARROW for x in (op, *op.operands))
        keeps_excess = "excess precision" in self.variations and is_narrow
        fuses = "fma" in self.variations and element is F32
        if keeps_excess and not any(x.shape.type.bits > 32 for x in (op, *op.operands)):
            given = [
                self._before_rounding(x, value) if x.shape.type.name in _NARROW else value
                for x, value in zip(op.operands, operands, strict=True)
            ]
            wide = [convert(x, F32) for x in given]
            exact = wide[0] if op.opcode == "convert" else arithmetic(op.opcode, F32, *wide)
        elif fuses and op.opcode == "multiply":
            exact = widest(operands[0]) * widest(operands[1])
        elif fuses and op.opcode in ("add", "subtract"):
            wide, n = [widest(x) for x in operands], int(op.operands[0].opcode != "multiply")
            if op.operands[n].opcode == "multiply":
                wide[n] = widest(self._before_rounding(op.operands[n], operands[n]))
            return convert(DIRECT[op.opcode](*wide), F32)
        elif "functions" in self.variations and op.opcode in TRANSCENDENTAL and element is F32:
            # This is under half a unit, so the result is one of the true value's two neighbours.
            scrambled = bits_of(operands[0]) * np.uint32(2654435761) + np.uint32(self.salt)
            error = (scrambled / 2.0**32 - 0.5) * 0.9 * 2.0**-24
            return convert(TRANSCENDENTAL[op.opcode](*map(widest, operands)) * (1 + error), F32)
        else:
            return None
        result = np.array(convert(exact, element))
        # A compiler fuses each module in its own way, so a copy rounds in other places.
        if (self._choice(op, 1000) + len(self.module.entry.root.shape.leaves())) % 4:
            self._unrounded[op] = result, np.asarray(exact)
        return result


@dataclass
class Machine:
    """A backend made of a `VaryingInterpreter`."""

    profile: object
    variations: tuple = ()
    salt: int = 0
    fault: object = None
    only_in: ir.Module | None = None
    """If it is given, the fault is in this module alone, and not in the judge's copies of it."""
    name: str = "machine"
    device: str = "NumPy"

    def require_available(self):
        pass

    def run(self, module, device_args):
        check_runnable(module, len(device_args))
        results = on_devices(
            module,
            [checked_arguments(module, args) for args in device_args],
            VaryingInterpreter,
            profile=self.profile,
            variations=self.variations,
            salt=self.salt,
            fault=self.fault if self.only_in in (None, module) else None,
        )
        nest = module.entry.root.shape.nest
        return [nest(x if x is None else np.array(x) for x in flatten(r)) for r in results]
