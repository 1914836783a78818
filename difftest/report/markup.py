"""The pieces of hlocheck's HTML pages. htpy escapes every string that is not already `Markup`."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TypeAlias

import htpy
from markupsafe import Markup

Content: TypeAlias = "str | Iterable[Content] | None"

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_LONGEST_LINE, _MOST_LINES = 400, 400


def tag(selector: str, /, *content: Content, **attributes: object) -> Markup:
    """`tag("td.count", "3", data_x=1)` is `<td class="count" data-x="1">3</td>`."""
    name, *classes = selector.split(".")
    texts = {k: f"{v:.6g}" if isinstance(v, float) else str(v) for k, v in attributes.items()}
    element = getattr(htpy, name)({"class": classes}, **texts)
    return Markup(element[content] if content else element)


def drawing(label: str, width: float, height: float, *content: Content) -> Markup:
    """An SVG picture, which shrinks to fit the page."""
    box = f"0 0 {width:g} {height:g}"
    return tag(
        "svg", *content, viewBox=box, width=width, height=height, role="img", aria_label=label
    )


def listing(text: str) -> Markup:
    lines = [
        line if len(line) <= _LONGEST_LINE else f"{line[:_LONGEST_LINE]} …"
        for line in text.splitlines()
    ]
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES:] = [f"… and {len(lines) - _MOST_LINES:,} more lines"]
    return tag("pre", "\n".join(lines))


def table(headings: Sequence[str], rows: Iterable[Sequence[Content]]) -> Markup:
    head = tag("thead", tag("tr", (tag("th", heading) for heading in headings)))
    body = tag("tbody", (tag("tr", (tag("td", cell) for cell in row)) for row in rows))
    return tag("div.scroll", tag("table.list", head, body))


def document(title: str, *content: Content) -> str:
    """Returns a whole page, which has no script and fetches nothing."""
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        tag("style", Markup(Path(__file__).with_name("style.css").read_text("utf-8"))),
    )
    return f"{tag('html', head, tag('body', *content), lang='en')}\n"
