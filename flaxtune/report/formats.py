"""Formats numbers and names for display. A missing value is a dash."""

import unicodedata

from flaxtune.system.escaping import escape_control_characters
from flaxtune.tasks.metrics.metric import MISSING, create_fraction_metric

_SI_PREFIXES = ("", "k", "M", "G", "T", "P", "E")

format_percent = create_fraction_metric("").format_value


def format_quantity(value: float | None, unit: str = "") -> str:
    """Return `value` with three significant digits and an SI prefix.

    >>> format_quantity(11_200_000), format_quantity(3.456e12, "FLOP")
    ('11.2 M', '3.46 TFLOP')
    >>> format_quantity(999_999, "B"), format_quantity(513)
    ('1 MB', '513')
    """
    if value is None:
        return MISSING
    rounded = float(f"{value:.3g}")
    power = sum(abs(rounded) >= 1000**exponent for exponent in range(1, len(_SI_PREFIXES)))
    return f"{rounded / 1000**power:g} {_SI_PREFIXES[power]}{unit}".strip()


def format_duration(seconds: float | None) -> str:
    """Return a duration in seconds, minutes or hours.

    >>> format_duration(9.84), format_duration(600), format_duration(9000)
    ('9.8 s', '10.0 min', '2.5 h')
    """
    if seconds is None:
        return MISSING
    if seconds < 300:
        return f"{seconds:.1f} s"
    if seconds < 7200:
        return f"{seconds / 60:.1f} min"
    return f"{seconds / 3600:.1f} h"


def format_learning_rate(value: float | None) -> str:
    """Return `value` with two significant digits, in scientific notation below 0.01.

    >>> [format_learning_rate(value) for value in (0.03, 0.000316, 1e-5, 0)]
    ['0.03', '3.2e-4', '1e-5', '0']
    """
    if value is None:
        return MISSING
    mantissa, exponent = f"{value:.1e}".split("e")
    return f"{float(mantissa):g}e{int(exponent)}" if int(exponent) < -2 else f"{value:.2g}"


def shorten_name(name: str, max_length: int = 32) -> str:
    """Return `name` as a plot label. Elide its middle, since similar names usually differ at an end.

    >>> shorten_name("Tropicana-Golden-Grapefruit", 15)
    'Tropica…pefruit'
    """
    name = escape_control_characters(name)
    half_length = (max_length - 1) // 2
    return name if len(name) <= max_length else f"{name[:half_length]}…{name[-half_length:]}"


def estimate_text_width(name: str) -> float:
    """Return the approximate width of the shortened `name`, in units of the font size."""
    return sum(
        1.0 if unicodedata.east_asian_width(character) in "WF" else 0.62 for character in shorten_name(name)
    )
