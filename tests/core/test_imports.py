"""Lazy imports, and the dependencies of the core."""

import subprocess
import sys

import pytest

import flaxtune as ft

SCRIPT = """
import importlib, os, pkgutil, sys
import flaxtune.core
assert "jax" not in sys.modules
import jax, optax

def capture_global_state():
    packages = {name.split(".")[0] for name in sys.modules} - sys.stdlib_module_names
    return dict(jax.config.values), dict(os.environ), packages

initial_state = capture_global_state()
for module in pkgutil.iter_modules(flaxtune.core.__path__, "flaxtune.core."):
    importlib.import_module(module.name)
assert flaxtune.by_depth(["*"])({"a": 0.0}) == {"a": "a"}
assert capture_global_state() == initial_state
"""


@pytest.mark.slow
def test_core_imports_only_jax_and_optax_and_changes_no_global_state():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)


def test_unknown_name_raises_attribute_error():
    with pytest.raises(AttributeError, match="by_width"):
        _ = ft.by_width
