"""The plain install needs no extra, and a missing extra gives one error that names it."""

import subprocess
import sys

import pytest

import flaxtune as ft
from flaxtune.system.extras import require_extra
from tests.helpers.toy_runs import get_subprocess_environment

IMPORT_EVERYTHING_WITHOUT_EXTRAS = """
import sys
for name in ["onnx", "onnxruntime", "tensorflow_datasets", "pyarrow", "pillow_heif", "tensorboardX"]:
    sys.modules[name] = None
import flaxtune, flaxtune.cli
for name in flaxtune.__all__:
    getattr(flaxtune, name)
"""


def test_a_missing_module_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ft.InputError, match=r"ONNX export needs the `onnx` extra.*pip install '\.\[onnx\]'"):
        require_extra("onnxruntime", "onnx", "ONNX export")


@pytest.mark.slow
def test_the_public_api_imports_without_any_extra():
    command = [sys.executable, "-c", IMPORT_EVERYTHING_WITHOUT_EXTRAS]
    result = subprocess.run(command, env=get_subprocess_environment(), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
