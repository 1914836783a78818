"""Errors that are small in the norm, but that rounding would not have placed so."""

import ml_dtypes
import numpy as np
import pytest

from hlocheck.difftest.evidence.patterns import Patterns
from hlocheck.difftest.evidence.spread import Spread

UNIT, NOISE = 2.0**-8, 0.02


def noisy(x, seed, noise=NOISE):
    draw = np.random.default_rng(seed).standard_normal(x.shape)
    return x + noise * draw * np.sqrt((x**2).mean(-1, keepdims=True))


def fit(reference, actual):
    spread = Spread(reference.astype(ml_dtypes.bfloat16), unit=UNIT)
    for seed in range(8):
        spread.add(noisy(reference, seed).astype(ml_dtypes.bfloat16))
    return spread.fit(actual.astype(ml_dtypes.bfloat16), 0.05)


@pytest.fixture(scope="module")
def reference():
    x = np.random.default_rng(99).standard_normal((8, 32, 256))
    x[3, 5] *= 0.01
    return x


def changed(x, at, change):
    x = x.copy()
    x[at] = change(x[at])
    return x


def test_noise_has_no_pattern(reference):
    assert all(fit(reference, noisy(reference, seed)).holds for seed in range(10, 16))


@pytest.mark.parametrize(
    ("at", "change"),
    [
        (np.s_[...], lambda x: x * 1.01),
        (np.s_[2], lambda x: x * 1.02),
        (np.s_[..., 7], lambda x: x + 0.02),
        (np.s_[3, 5], lambda x: x + np.resize([1.2e-3, -1.2e-3], 256)),
        (np.s_[3, 5, 9], lambda x: x + 0.004),
    ],
    ids=["scale", "scale of a batch", "shifted column", "quiet row", "element of a quiet row"],
)
def test_a_pattern_is_no_rounding(reference, at, change):
    found = fit(reference, changed(noisy(reference, 20, NOISE / 2), at, change))
    assert found.has_pattern and not found.holds and found.error < NOISE


def test_a_row_may_not_be_noisier_than_its_own_noise():
    x = np.random.default_rng(99).standard_normal((256, 256))
    patterns = Patterns(x, 1.0, 2.0**-24, 0.0)
    for seed in range(8):
        patterns.add(noisy(x, seed))
    actual = noisy(x, 9)
    assert not patterns.are_in(actual, x, 0.05)
    actual[7] = x[7] + np.resize([0.09, -0.09], 256)
    assert patterns.are_in(actual, x, 0.05)


def test_an_overflow_in_a_loud_run_is_not_the_growth_of_residue():
    x = np.random.default_rng(0).standard_normal((4, 64))

    def spread(*runs):
        found = Spread(x)
        for run in runs:
            found.add(run, may_overflow=True)
        return found

    quiet = spread(noisy(x, 1, 1))
    assert quiet.grows_into(spread(noisy(x, 2, 8)))
    assert not quiet.grows_into(spread(noisy(x, 2, 1), x * np.inf))
