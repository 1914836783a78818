"""What a backend is allowed to do with floating point, and where HLO leaves it a choice."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from ...ir import InputError, Instruction
from ...ir.types import ElementType

# The worst errors that the CUDA programming guide lists for its f32 and f64 functions.
CUDA_ULPS = {
    "acos": 2, "acosh": 4, "asin": 2, "asinh": 3, "atan2": 3, "atanh": 3, "cbrt": 1, "cosh": 2,
    "cosine": 2, "erf": 2, "exponential": 2, "exponential-minus-one": 1, "log": 1,
    "log-plus-one": 1, "power": 4, "rsqrt": 2, "sine": 2, "sinh": 3, "tan": 4, "tanh": 2,
    "exp2": 2, "log2": 1,
    # An exponential used twice, a sum and a quotient, in units that may be half the size.
    "logistic": 10,
}  # fmt: skip


@dataclass(frozen=True)
class Profile:
    """The defaults describe `ref` and `gpu`. Each other value is a row of `allowances.py`."""

    ulps: Mapping[str, float] = field(default_factory=lambda: CUDA_ULPS)
    """By opcode, or by `opcode type`. For narrow floats, in units of f32, in which they are
    computed."""
    rounds_each_op: bool = True
    """Otherwise a result may keep excess precision, as in a fused multiply-add."""
    sums_narrow_floats_in_f32: bool = True
    """Otherwise every step of a reduction may round to the element type."""
    narrow_dots: frozenset[str] = frozenset()
    """The result types to which every step of a dot or a convolution may round."""
    composed: frozenset[str] = frozenset()
    """The functions that are built from other ops, so that each step rounds to a narrow type."""
    argument_ulps: Mapping[str, float] = field(default_factory=dict)
    """The functions that are right only for a last argument that is off by this much."""
    flushes_subnormals: bool = False
    """Arithmetic on bf16, f32 and f64 may read or write a subnormal as zero."""
    rewrites_algebra: bool = False
    """Neighbouring ops may be regrouped as if they were exact. `rewrites.py` has the rules."""
    sums_into_addend: bool = False
    """What is added to a dot or a convolution may be where its sum starts."""
    repeats_init: bool = False
    """A reduction may apply its init value any number of times, or not at all."""
    sorts_stably: bool = True
    """Even where the module does not ask for it."""
    defines_integer_overflow: bool = True
    """It has XLA's values for x / 0, MIN / -1, and a float that no integer of the type holds."""
    draws_xla_bits: bool = True
    """rng-bit-generator lays its bits out as XLA's expander does, which HLO does not promise."""
    tf32: Callable[[Instruction], bool] | None = None
    """Whether this f32 dot or convolution may cut its operands to 10 bits."""
    tensor_cores: bool = False
    """A dot's sum may be truncated at each step, which errs twice as much as rounding."""
    online_softmax: bool = False
    """A softmax's sum, and its dot with values, may be rescaled as its maximum grows."""
    fp8_sums: Callable[[Instruction], bool] | None = None
    """Whether this product of 8-bit floats may keep only 13 bits of its partial sums."""
    typical: bool = False
    """Not sound: n roundings in f32 or wider add up as √n."""
    defines_dynamic_padding: bool = True
    """An array that grows gains zeros, and dynamic operands that disagree are cut to the least."""
    computes_f8_in_f16: bool = False
    """A float of 8 bits or fewer is worked out in f16, and so rounded twice."""
    skips_conversions: bool = False
    """Excess precision also covers a conversion from an integer, or to 8 bits or fewer."""
    rounds_products: bool = False
    """Those of a dot with a vector, and of a scaled dot's factor with its scale."""
    excluded_rewrites: frozenset[str] = frozenset()
    """The names of the rules that `rewrites_algebra` does not grant."""
    partial_sums: int = 0
    """A sum may be split into so many parts, each rounded to the result's type."""
    recomputes_reductions: bool = False
    """Each user of a reduction may work it out afresh, and so see another allowed value."""

    def ulps_of(self, opcode: str, element: ElementType) -> float:
        return self.ulps.get(f"{opcode} {element}", self.ulps.get(opcode, CUDA_ULPS[opcode]))

    def goes_through_f16(self, element: ElementType) -> bool:
        fits = element.is_float and element.bits <= 8 and element.name != "f8e8m0fnu"
        return self.computes_f8_in_f16 and fits

    def strict(self) -> "Profile":
        """With every op rounded by itself, as written."""
        return replace(self, rounds_each_op=True, rewrites_algebra=False, tf32=None)


def optimizing(profile: Profile) -> Profile:
    """For a module that stands for another: a pass may have done to it what XLA's may."""
    return replace(
        profile,
        rounds_each_op=False,
        rewrites_algebra=True,
        excluded_rewrites=frozenset(),
        sums_narrow_floats_in_f32=False,
        repeats_init=True,
        sorts_stably=False,
        composed=profile.composed | {"logistic"},
    )


# XLA's own budgets, in codegen/intrinsic/accuracy/accuracy_budget.h, go up to 7 ULPs. What one
# version gets more wrong than this is a known fault, and has no entry here.
_COMPILERS_ULPS = {**dict.fromkeys(CUDA_ULPS, 8), "logistic": CUDA_ULPS["logistic"]}

XLA = Profile(
    ulps=_COMPILERS_ULPS,
    rounds_each_op=False,
    sums_narrow_floats_in_f32=False,
    narrow_dots=frozenset(["f16"]),
    composed=frozenset(["logistic"]),
    flushes_subnormals=True,
    rewrites_algebra=True,
    repeats_init=True,
    sorts_stably=False,
    defines_dynamic_padding=False,
    computes_f8_in_f16=True,
)


def _allows_less_than_highest(op: Instruction) -> bool:
    return "highest" not in str(op.attr("operand_precision")).lower()


XLA_GPU = replace(
    XLA,
    tf32=_allows_less_than_highest,
    tensor_cores=True,
    skips_conversions=True,
    rounds_products=True,
    sums_into_addend=True,
    recomputes_reductions=True,
)

IREE = Profile(
    ulps=_COMPILERS_ULPS,
    rounds_each_op=False,
    sums_narrow_floats_in_f32=False,
    narrow_dots=frozenset(["f16", "bf16"]),
    composed=frozenset(["logistic", "rsqrt", "power"]),
    argument_ulps=dict.fromkeys(["sine", "cosine", "tan", "power"], 4),
    flushes_subnormals=True,
    sums_into_addend=True,
    repeats_init=True,
    sorts_stably=False,
    defines_integer_overflow=False,
    draws_xla_bits=False,
    defines_dynamic_padding=False,
)

PROFILES = {"strict": Profile(), "xla": XLA, "xla-gpu": XLA_GPU, "iree": IREE}


def profile_named(name: str | Profile) -> Profile:
    """A profile that is already made is returned as it is."""
    if isinstance(name, Profile):
        return name
    if name not in PROFILES:
        raise InputError(f"there is no profile {name!r}; there are {', '.join(PROFILES)}")
    return PROFILES[name]
