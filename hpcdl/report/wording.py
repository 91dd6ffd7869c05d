"""Numbers, times and names as the page shows them."""

import math
import time
from typing import Any

_PREFIXES = ("", "k", "M", "G", "T", "P", "E")


def is_number(value: Any) -> bool:
    """Whether a value is a finite number that can be drawn."""
    return type(value) in (int, float) and abs(value) < 1e300


def number(value: Any) -> str:
    if not is_number(value):
        return "none" if value is None else str(value)
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"


def with_prefix(value: float, unit: str = "") -> str:
    """A number with an SI prefix: `1.2 TFLOP/s`, or without a unit `1.2T`."""
    rounded = float(f"{value:.3g}")
    power = min(int(math.log10(abs(rounded)) // 3), len(_PREFIXES) - 1) if abs(rounded) >= 1 else 0
    return f"{rounded / 1000**power:g}{' ' * bool(unit)}{_PREFIXES[power]}{unit}"


def percent(part: float, whole: float) -> str:
    """A share in percent, which is never rounded to 0% or 100%."""
    text = f"{part / whole:.0%}"
    return "<1%" if text == "0%" and part > 0 else ">99%" if text == "100%" and part < whole else text


def count(amount: int, noun: str, plural: str = "") -> str:
    return f"{amount:,} {noun if amount == 1 else plural or noun + 's'}"


def timestamp(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(seconds))


def shortened(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"
