"""Reads the faults in faults.toml, and plants them."""

import re
import tomllib
from pathlib import Path
from typing import NamedTuple


class Fault(NamedTuple):
    area: str
    name: str
    file: str
    right: str
    wrong: str

    def planted_in(self, text: str) -> str:
        pattern = r"\s*".join(map(re.escape, self.right.split()))
        text, count = re.subn(pattern, lambda _: self.wrong, text)
        if count != 1:
            raise LookupError(f"{self.name}: gpu/{self.file} has {self.right!r} {count} times")
        return text


def load_faults() -> list[Fault]:
    by_area = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
    return [Fault(area, **entry) for area, entries in by_area.items() for entry in entries]
