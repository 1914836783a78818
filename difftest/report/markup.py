"""Builds markup as a tree, so that no text can ever be taken for a tag."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TypeAlias
from xml.etree.ElementTree import Element, tostring

Content: TypeAlias = "Element | str | Iterable[Content] | None"

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_LONGEST_LINE, _MOST_LINES = 400, 400


def _append(parent: Element, content: Content) -> None:
    if isinstance(content, Element):
        parent.append(content)
    elif isinstance(content, str) and len(parent):
        parent[-1].tail = (parent[-1].tail or "") + content
    elif isinstance(content, str):
        parent.text = (parent.text or "") + content
    elif content is not None:
        for part in content:
            _append(parent, part)


def tag(selector: str, /, *content: Content, **attributes: object) -> Element:
    """`tag("td.count", "3", data_x=1)` is `<td class="count" data-x="1">3</td>`."""
    name, *classes = selector.split(".")
    element = Element(name, {"class": " ".join(classes)} if any(classes) else {})
    for key, value in attributes.items():
        element.set(key.replace("_", "-"), f"{value:.6g}" if type(value) is float else str(value))
    _append(element, content)
    return element


def drawing(label: str, width: float, height: float, *content: Content) -> Element:
    box = f"0 0 {width:g} {height:g}"
    return tag(
        "svg", *content, viewBox=box, width=width, height=height, role="img", aria_label=label
    )


def listing(text: str) -> Element:
    lines = [
        line if len(line) <= _LONGEST_LINE else f"{line[:_LONGEST_LINE]} …"
        for line in text.splitlines()
    ]
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES:] = [f"… and {len(lines) - _MOST_LINES:,} more lines"]
    return tag("pre", "\n".join(lines))


def table(headings: Sequence[str], rows: Iterable[Sequence[Content]]) -> Element:
    head = tag("thead", tag("tr", (tag("th", heading) for heading in headings)))
    body = tag("tbody", (tag("tr", (tag("td", cell) for cell in row)) for row in rows))
    return tag("div.scroll", tag("table.list", head, body))


def document(title: str, *content: Content) -> str:
    """A whole page, with no script and nothing to fetch."""
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        tag("style", Path(__file__).with_name("style.css").read_text("utf-8")),
    )
    page = tag("html", head, tag("body", *content), lang="en")
    return f"<!DOCTYPE html>\n{tostring(page, 'unicode', method='html')}\n"
