import itertools
import re

from hypothesis import given
from hypothesis import strategies as st

from hlocheck.gpu.indexing import Index, delinearize, linearize

OPERATIONS = st.tuples(st.sampled_from(["+", "*", "//", "%", "+y"]), st.integers(-12, 24))


@given(st.integers(1, 20), st.integers(1, 6), st.lists(OPERATIONS, max_size=6))
def test_simplified_expressions_keep_their_values_and_ranges(x_limit, y_limit, operations):
    def build(x, y):
        for name, n in operations:
            x = {
                "+": x + n,
                "*": x * n,
                "+y": x + y * n,
                "//": x // (abs(n) + 1),
                "%": x % (abs(n) + 1),
            }[name]
        return x

    def unsigned(value):
        assert value >= 0
        return value

    index = build(Index.symbol("x", 0, x_limit), Index.symbol("y", 0, y_limit))
    code = re.sub(r"(?<=\d)(u|LL)", "", index.text).replace("/", "//")
    for x, y in itertools.product(range(x_limit + 1), range(y_limit + 1)):
        assert (
            index.low
            <= eval(code, {"x": x, "y": y, "u32": unsigned, "u64": unsigned, "s64": int})
            == build(x, y)
            <= index.high
        )


def test_a_reshape_of_contiguous_data_costs_nothing():
    position = Index.symbol("t", 0, 119) * 4 + 3
    assert linearize(delinearize(position, (5, 1, 8, 12)), (5, 1, 8, 12)) == position


def test_indices_are_wide_only_when_they_must_be():
    assert not (Index.symbol("t", 0, 1 << 20) * 1024).wide
    assert "LL" in (Index.symbol("t", 0, 1 << 21) * 1024).text
