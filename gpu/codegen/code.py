"""Writes the statements of one kernel."""

from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from ..analysis.indexing import INT_MAX, Index


class Code:
    """Remembers what each open scope has computed, so that nothing is computed twice."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._scopes: list[dict[Hashable, Any]] = [{}]
        self._count = 0
        self.path: tuple[int, ...] = ()
        """The line on which each open scope began."""

    def line(self, text: str) -> None:
        self.lines.append("  " * len(self._scopes) + text)

    def fresh(self, stem: str) -> str:
        self._count += 1
        return f"{stem}{self._count}"

    def recall(self, key: Hashable) -> Any:
        for scope in reversed(self._scopes):
            if key in scope:
                return scope[key]
        return None

    def remember(self, key: Hashable, value: Any) -> Any:
        self._scopes[-1][key] = value
        return value

    def let(self, ctype: str, expression: str) -> str:
        """Name a pure expression of other named values."""
        key = (ctype, expression)
        return self.recall(key) or self.remember(key, self.read(ctype, expression))

    def read(self, ctype: str, expression: str) -> str:
        """Name the present value of something that may change."""
        name = self.fresh("v")
        self.line(f"const {ctype} {name} = {expression};")
        return name

    def variable(self, ctype: str, initial: str = "{}") -> str:
        name = self.fresh("a")
        self.line(f"{ctype} {name} = {initial};")
        return name

    def assign(self, variables: list[str], values: list[str]) -> None:
        for variable, value in zip(variables, values, strict=True):
            self.line(f"{variable} = {value};")

    def index(self, expression: str, low: int, high: int) -> Index:
        """Name an integer whose range is known."""
        if low >= high:
            return Index(constant=low)
        return Index.symbol(
            self.let("s64" if max(high, -low) > INT_MAX else "int", expression), low, high
        )

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header} {{".lstrip())
        self._scopes.append({})
        self.path += (len(self.lines),)
        yield
        self.path = self.path[:-1]
        self._scopes.pop()
        self.line("}")

    @contextmanager
    def loop(
        self, count: Index | int, start: Index | int = 0, step: int = 1, unroll: int = 1
    ) -> Iterator[Index]:
        name, most = self.fresh("i"), count.high if isinstance(count, Index) else count
        self.line(f"#pragma unroll {unroll}")
        ctype = "s64" if most + step > INT_MAX else "int"
        with self.block(f"for ({ctype} {name} = {start}; {name} < {count}; {name} += {step})"):
            yield Index.symbol(name, 0, most - 1)

    def when(self, *conditions: str) -> Any:
        """A block under the conditions that are not empty."""
        joined = " && ".join(filter(None, conditions))
        return self.block(f"if ({joined})") if joined else nullcontext()

    def narrowed(self, index: Index, size: int) -> Index:
        """The same index, under a guard that keeps it in [0, size)."""
        return index if 0 <= index.low <= index.high < size else self.index(str(index), 0, size - 1)

    def clamped(self, index: Index, size: int) -> Index:
        """The nearest index below `size`, so that a thread past the end needs no branch."""
        if index.high < size:
            return index
        return self.index(f"min({index.ctype}({index}), {index.ctype}({size - 1}))", 0, size - 1)


def holds(guards: Iterable[tuple[Index, int]]) -> str:
    """The condition that each index is within its size."""
    return " && ".join(filter(None, (within(index, size) for index, size in guards)))


def within(index: Index, size: int) -> str:
    """The condition 0 ≤ index < size, without the parts that always hold."""
    checks = [f"{index} >= 0"] * (index.low < 0) + [f"{index} < {size}"] * (index.high >= size)
    return " && ".join(checks)
