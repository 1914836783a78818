"""What a backend is allowed to do with floating point, and where HLO leaves it a choice."""

from collections.abc import Mapping
from dataclasses import dataclass, field

# The worst errors that the CUDA programming guide lists for its f32 and f64 functions.
CUDA_ULPS = {
    "acos": 2, "acosh": 4, "asin": 2, "asinh": 3, "atan2": 3, "atanh": 3, "cbrt": 1, "cosh": 2,
    "cosine": 2, "erf": 2, "exponential": 2, "exponential-minus-one": 1, "log": 1,
    "log-plus-one": 1, "power": 4, "rsqrt": 2, "sine": 2, "sinh": 3, "tan": 4, "tanh": 2,
    # An exponential used twice, a sum and a quotient, in units that may be half the size.
    "logistic": 10,
}  # fmt: skip


@dataclass(frozen=True)
class Profile:
    ulps: Mapping[str, float] = field(default_factory=lambda: CUDA_ULPS)
    """For narrow floats, in units of f32, in which they are computed."""
    rounds_each_op: bool = True
    """Otherwise a result may keep excess precision, as in a fused multiply-add."""
    sums_narrow_floats_in_f32: bool = True
    """Otherwise every step of a sum or a dot may round to the element type."""
