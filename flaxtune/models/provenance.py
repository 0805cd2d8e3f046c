"""Recording which directory a module was loaded from, so that a run on the module can use its settings."""

from pathlib import Path
from typing import Any


def set_origin(model: Any, directory: Path, children: tuple[str, ...] = ()) -> None:
    """Record on `model` that it was loaded from `directory`.

    Args:
        model: an NNX module.
        directory: that of a pretrained model or of a run.
        children: the module's attribute names in definition order, which `nnx.merge` does not preserve.
    """
    model.flaxtune_origin = str(directory.resolve())
    model.flaxtune_children = children


def get_origin(model: Any) -> Path | None:
    """Return the directory that `set_origin` recorded, or None if flaxtune did not load `model`."""
    directory = getattr(model, "flaxtune_origin", None)
    return Path(directory) if directory else None


def get_child_names(model: Any) -> tuple[str, ...]:
    """Return the attribute names of `model`, starting with those that `set_origin` recorded."""
    return tuple(dict.fromkeys([*getattr(model, "flaxtune_children", ()), *vars(model)]))


def has_definition_order(model: Any) -> bool:
    """Return whether `get_child_names(model)` is in definition order, and not sorted by `nnx.merge`.

    In a newly constructed module, NNX's internal attributes come first and are not in alphabetical order.
    """
    first_names = list(get_child_names(model)[:2])
    return first_names != sorted(first_names)
