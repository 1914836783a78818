"""Builds markup as a tree, so that no text can ever be taken for a tag."""

from collections.abc import Iterable
from typing import TypeAlias
from xml.etree.ElementTree import Element

Content: TypeAlias = "Element | str | Iterable[Content] | None"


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
