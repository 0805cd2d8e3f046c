"""Renders the templates and writes the files of a report.

HTML and control characters are escaped in every value, except the SVG markup that `save_plots` returns.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2
from markupsafe import Markup

from flaxtune.report import formats
from flaxtune.system.atomic_files import write_text_atomically
from flaxtune.system.escaping import escape_control_characters


def _escape_value(value: Any) -> str:
    return value if isinstance(value, Markup) else escape_control_characters(str(value))


def _quote_path(path: str | Path) -> str:
    return quote(os.fsencode(path))


_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    finalize=_escape_value,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_ENVIRONMENT.filters.update(
    percent=formats.format_percent,
    quantity=formats.format_quantity,
    duration=formats.format_duration,
    learning_rate=formats.format_learning_rate,
    shorten=formats.shorten_name,
    quote_path=_quote_path,
)


def render_template(template: str, **values: Any) -> str:
    """Return the file `template` of templates/, rendered with `values`."""
    return _ENVIRONMENT.get_template(template).render(values)


def save_plots(directory: Path, plots: Mapping[str, str], prefix: str = "") -> dict[str, Markup]:
    """Write each SVG plot to `directory`/plots, and return its markup for embedding in a page."""
    for name, svg in plots.items():
        _write_file(directory / "plots" / f"{prefix}{name}.svg", svg)
    return {name: Markup(svg[svg.index("<svg") :]) for name, svg in plots.items()}


def save_page(directory: Path, template: str, **values: Any) -> Path:
    """Render `template` into `directory`/report.html, and return that path."""
    return _write_file(directory / "report.html", render_template(template, **values))


def _write_file(file: Path, text: str) -> Path:
    file.parent.mkdir(parents=True, exist_ok=True)
    write_text_atomically(file, text)
    return file
