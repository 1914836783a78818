"""One table of how backends do on the corpus, by opcode and type."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from markupsafe import Markup

from ...corpus import Outcome
from ...ir.outputs import write_output
from ...ir.types import TYPES
from .markup import Content, document, table, tag

_WIRING = ("parameter", "constant", "tuple", "get-tuple-element")
_RIGHT, _WRONG = ("pass", "close", "unexpected-pass"), ("fail", "expected-fail")
_MOST_NAMED, _LONGEST_DETAIL = 8, 300
_LEGEND = {
    "passes": "all pass",
    "refuses": "none fails, some are refused",
    "mixed": "some fail",
    "fails": "some fail, none passes",
}


class Conformance(NamedTuple):
    backend: str
    """The backend's name and options, as the user gave them."""
    device: str
    outcomes: Sequence[Outcome]

    @property
    def counts(self) -> Counter[str]:
        return Counter(outcome.status for outcome in self.outcomes)


def _cell(number: int, outcomes: Sequence[Outcome]) -> Markup:
    if not outcomes:
        return tag("td")
    # The case with the fewest ops is the likeliest to be about this one.
    others = [outcome for outcome in outcomes if outcome.status not in _RIGHT]
    others.sort(key=lambda outcome: (outcome.status not in _WRONG, len(outcome.opcodes)))
    passed = len(outcomes) - len(others)
    if not others:
        return tag("td.passes", str(passed))
    kind = ("mixed" if passed else "fails") if others[0].status in _WRONG else "refuses"
    named = "\n".join(f"{x.name}: {x.status}" for x in others[:_MOST_NAMED])
    link = tag("a", f"{passed}/{len(outcomes)}", href=f"#{number}-{others[0].name}", title=named)
    return tag(f"td.{kind}", link)


def _matrix(results: Sequence[Conformance], labels: Sequence[str]) -> Markup:
    cells: dict[tuple[str, str, int], list[Outcome]] = defaultdict(list)
    for number, result in enumerate(results):
        for outcome in result.outcomes:
            for opcode, element in (x for x in outcome.typed_opcodes if x[0] not in _WIRING):
                cells[opcode, element, number].append(outcome)
    opcodes, used = sorted({key[0] for key in cells}), {key[1] for key in cells}
    types = [name for name in TYPES if name in used]

    def rows(opcode: str) -> Content:
        for number, label in enumerate(labels):
            name = None if number else tag("th", opcode, scope="rowgroup", rowspan=len(labels))
            row = (_cell(number, cells[opcode, element, number]) for element in types)
            yield tag("tr", name, tag("th.backend", label, scope="row"), row)

    headings = (tag("th.turned", tag("span", name), scope="col") for name in types)
    head = tag("thead", tag("tr", tag("th", "opcode"), tag("th", "backend"), headings))
    return tag("table.coverage.conformance", head, (tag("tbody", rows(x)) for x in opcodes))


def _others(number: int, label: str, result: Conformance) -> Content:
    rows = [
        [
            tag("code.source", x.name, id=f"{number}-{x.name}"),
            tag("span.kind", x.status),
            tag("code.source", x.detail[:_LONGEST_DETAIL]),
        ]
        for x in sorted(result.outcomes, key=lambda x: x.status not in _WRONG)
        if x.status not in _RIGHT
    ]
    heading = tag("h2", f"What {label} does not pass")
    return [heading, table(["Case", "Status", "Detail"], rows)] if rows else None


def write_conformance(results: Sequence[Conformance], path: Path) -> None:
    names = [result.backend.split()[0] for result in results]
    labels = [
        name if names.count(name) == 1 else f"{name} ({n})" for n, name in enumerate(names, 1)
    ]
    statuses = [status for status, _ in sum((r.counts for r in results), Counter()).most_common()]
    totals = (
        [
            [label, tag("code.source", r.backend.removeprefix(name))],
            r.device,
            *(f"{r.counts[status]:,}" for status in statuses),
        ]
        for label, name, r in zip(labels, names, results, strict=True)
    )
    text = document(
        f"hlocheck: conformance of {', '.join(labels)}",
        tag("h1", "hlocheck conformance"),
        table(["Backend", "Device", *statuses], totals),
        tag("h2", "By opcode and type"),
        tag(
            "p.note",
            "The cases that pass, of those in which the opcode works on the type. A case counts "
            "against every op in it; a link leads to the smallest that did not pass.",
        ),
        tag("p.legend", (tag(f"span.{kind}", words) for kind, words in _LEGEND.items())),
        tag("div.scroll.tall", _matrix(results, labels)),
        (
            _others(n, label, result)
            for n, (label, result) in enumerate(zip(labels, results, strict=True))
        ),
    )
    write_output(path, text.encode(errors="replace"))
