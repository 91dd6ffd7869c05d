"""HTML and SVG as element trees, in which a string can only ever be text."""

import re
from collections.abc import Iterable, Sequence
from typing import Any
from xml.etree.ElementTree import Element

_UNPRINTABLE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f]")
_COLOURS = 8


def tag(name: str, /, *children: Any, **attributes: Any) -> Element:
    """An element. `name` may end in `.class`. Children are elements, text, None or iterables of these."""
    name, *classes = name.split(".")
    element = Element(name, {"class": " ".join(classes)} if classes else {})
    for key, value in attributes.items():
        if value is not None:
            element.set(key.replace("_", "-"), f"{value:.6g}" if isinstance(value, float) else _printable(str(value)))
    _append(element, children)
    return element


def _append(parent: Element, children: Iterable[Any]) -> None:
    for child in children:
        if isinstance(child, Element):
            parent.append(child)
        elif isinstance(child, str) and len(parent):
            parent[-1].tail = (parent[-1].tail or "") + _printable(child)
        elif isinstance(child, str):
            parent.text = (parent.text or "") + _printable(child)
        elif child is not None:
            _append(parent, child)


def _printable(text: str) -> str:
    return _UNPRINTABLE.sub("", text)


def colour(number: int) -> str:
    """The CSS class for the series with this number."""
    return f"c{number % _COLOURS}"


def svg(width: float, height: float, description: str, *children: Any) -> Element:
    return tag("svg", *children, viewBox=f"0 0 {width:g} {height:g}", role="img", aria_label=description)


def figure(title: str, *children: Any, wide: bool = False) -> Element:
    return tag("figure.wide" if wide else "figure", tag("figcaption", title), *children)


def legend(entries: Iterable[tuple[str, str]]) -> Element:
    """A legend, from pairs of a CSS class and its meaning."""
    return tag("p.legend", (tag("span", tag(f"i.{style}"), meaning) for style, meaning in entries))


def stacked_bar(parts: Sequence[tuple[str, str, float]]) -> Element:
    """A bar cut into parts, each with a CSS class, a tooltip and a size."""
    total = sum(size for *_, size in parts)
    return tag(
        "div.shares",
        (tag(f"i.{style}", title=tip, style=f"flex:{1000 * size / total:.2f}") for style, tip, size in parts if size),
    )


def facts(entries: Iterable[tuple[str, str]]) -> Element:
    """A row of headline figures, from pairs of a name and a value."""
    return tag("dl.facts", (tag("div", tag("dt", name), tag("dd", value)) for name, value in entries))


def table(head: Sequence[str], rows: Iterable[Sequence[Any]]) -> Element:
    header = tag("thead", tag("tr", (tag("th", name) for name in head)))
    body = tag("tbody", (tag("tr", (tag("td", cell) for cell in row)) for row in rows))
    return tag("div.scroll", tag("table", header, body))


def badge(state: str) -> Element:
    return tag(f"span.badge.{state}", state)


def note(text: str) -> Element:
    return tag("p.note", text)
