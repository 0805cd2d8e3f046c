"""Importing the dependencies that only an extra installs."""

import importlib
from types import ModuleType

from flaxtune.errors import InputError


def require_extra(module_name: str, extra: str, purpose: str) -> ModuleType:
    """Import and return a module, or raise an InputError that names the `extra` that installs it.

    Args:
        module_name: the module to import, such as "onnxruntime".
        extra: the name of the extra in pyproject.toml.
        purpose: what needs the module, as the subject of a sentence, such as "ONNX export".
    """
    try:
        return importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise InputError(
            f"{purpose} needs the `{extra}` extra ({error}). In flaxtune's source directory, run: "
            f"pip install '.[{extra}]'"
        ) from None
