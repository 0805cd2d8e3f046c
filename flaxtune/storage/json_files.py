"""JSON files that carry the number of their format."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flaxtune.errors import InputError
from flaxtune.storage.schema import FORMAT
from flaxtune.system.atomic_files import write_text_atomically


def read_versioned_json(file: Path) -> dict[str, Any]:
    """Read `file`, and reject it if it is corrupt or of a newer format."""
    try:
        content = json.loads(file.read_bytes())
        is_newer = content["format"] > FORMAT
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"{file} is corrupt ({error}). Restore it from a copy.") from None
    if is_newer:
        raise InputError(
            f"{file.parent} has format {content['format']}, and this flaxtune reads up to {FORMAT}. "
            "Upgrade flaxtune."
        )
    return content


def write_versioned_json(file: Path, content: Mapping[str, Any]) -> None:
    """Write `content` atomically, with the current format unless it states its own."""
    write_text_atomically(file, json.dumps({"format": FORMAT, **content}, allow_nan=False) + "\n")
