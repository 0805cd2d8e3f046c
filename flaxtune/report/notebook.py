"""Displays a report in a notebook."""

import html
from pathlib import Path


def render_iframe(report_file: Path) -> str | None:
    """Return the report in an iframe, which isolates its styles, or None if the file does not exist."""
    if not report_file.is_file():
        return None
    style = "width: 100%; height: 640px; border: 1px solid #dde1e5; background: #fff"
    source = html.escape(report_file.read_text("utf-8"))
    return f'<iframe sandbox style="{style}" srcdoc="{source}"></iframe>'
