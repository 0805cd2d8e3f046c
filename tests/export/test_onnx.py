"""The ONNX export of a run, loaded by onnxruntime."""

import dataclasses
import json
import runpy
import shutil
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from flax import nnx

import flaxtune as ft
from flaxtune.export import onnx_rules
from flaxtune.inputs.registry import INPUTS
from flaxtune.inputs.specs import PreprocessScript
from tests.helpers.task_data import make_color_data
from tests.helpers.tiny_models import write_tiny_vit
from tests.helpers.toy_runs import assert_close, get_subprocess_environment, make_image_arrays

ONE_EPOCH = {"schedule": "full", "epochs": 1, "quiet": True}
FEATURES = np.random.default_rng(0).random((40, 5), np.float32)


def create_mlp():
    return nnx.Sequential(nnx.Linear(5, 4, rngs=nnx.Rngs(0)), jnp.tanh, nnx.Linear(4, 1, rngs=nnx.Rngs(1)))


def run_export(directory, onnx_inputs):
    return onnxruntime.InferenceSession(directory / "model.onnx").run(None, onnx_inputs)[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "schedule"),
    [("classification", "quick"), ("multilabel", "linear_probe"), ("regression", "lora")],
)
def test_image_export_matches_the_run_on_uint8_pixels(task, schedule, tmp_path):
    images, targets = make_color_data(150, size=16)
    data = make_image_arrays(300, size=16) if task == "classification" else (images, targets[task])
    settings = {"task": task, "schedule": schedule, "image_size": 16, "quiet": True}
    run = ft.fine_tune(data, write_tiny_vit(tmp_path / "vit"), tmp_path / "run", **settings)
    directory = tmp_path / "export"
    run.export(directory, format="onnx")
    for count in (1, 5):
        assert_close(run_export(directory, {"images": images[:count]}), run.outputs(images[:count]))
    config = json.loads((directory / "config.json").read_text())
    assert config["labels"] == list(run.classes)
    assert config["resize"]["width"] == 16
    assert ("thresholds" in config) == (task == "multilabel")
    assert ("abstain" in config) == (task == "classification")
    with pytest.raises(ft.InputError, match="already has"):
        run.export(directory, format="onnx")


@pytest.fixture(scope="module")
def array_run(tmp_path_factory):
    return ft.fine_tune(
        (FEATURES, FEATURES.sum(1)), create_mlp(), tmp_path_factory.mktemp("run"), **ONE_EPOCH
    )


@pytest.mark.slow
def test_array_export_matches_the_run(array_run, tmp_path):
    array_run.export(tmp_path, "onnx")
    assert_close(run_export(tmp_path, {"input": FEATURES}), array_run.outputs(FEATURES))


@pytest.mark.slow
def test_graph_that_differs_from_the_run_is_not_written(array_run, tmp_path, monkeypatch):
    monkeypatch.setitem(onnx_rules.RULES, "tanh", onnx_rules.RULES["rsqrt"])
    with pytest.raises(ft.InputError, match="differs from the run"):
        array_run.export(tmp_path / "export", "onnx")
    assert not (tmp_path / "export").exists()


@pytest.mark.slow
@pytest.mark.parametrize("module_name", ["onnx", "onnxruntime"])
def test_missing_package_gives_an_error_that_names_the_extra(array_run, module_name, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, module_name, None)
    with pytest.raises(ft.InputError, match="ONNX export needs the `onnx` extra"):
        array_run.export(tmp_path / "export")
    assert not (tmp_path / "export").exists()


@pytest.mark.slow
def test_importing_the_api_does_not_import_the_extra():
    script = "import sys, flaxtune.api.fine_tune; print({'onnx', 'onnxruntime'} & sys.modules.keys())"
    output = subprocess.check_output(
        [sys.executable, "-c", script], text=True, env=get_subprocess_environment()
    )
    assert output == "set()\n"


class TwoInputModel(nnx.Module):
    def __init__(self, keys):
        self.keys = keys
        self.mlp = create_mlp()

    def __call__(self, batch):
        features, scales = (batch[key] for key in self.keys)
        return self.mlp(features * scales)


@pytest.mark.slow
@pytest.mark.parametrize("keys", [(0, 1), ("features", "scales")])
def test_tuple_and_dict_inputs_export_from_formats_3_and_4(keys, tmp_path):
    arrays = (FEATURES, np.arange(40, dtype=np.int32)[:, None] % 2)
    batch = arrays if keys == (0, 1) else dict(zip(keys, arrays, strict=True))
    run = ft.fine_tune((batch, FEATURES.sum(1)), TwoInputModel(keys), tmp_path / "format4", **ONE_EPOCH)
    record_file = shutil.copytree(run.folder, tmp_path / "format3") / "run.json"
    record = json.loads(record_file.read_bytes())
    del record["blueprint"]["inputs"]["array_specs"]
    record_file.write_text(json.dumps(record | {"format": 3}))
    onnx_inputs = dict(zip(map(str, keys), arrays, strict=True))
    for name in ("format3", "format4"):
        ft.load(tmp_path / name, TwoInputModel(keys)).export(tmp_path / name / "export")
        assert_close(run_export(tmp_path / name / "export", onnx_inputs), run.outputs(batch))


def count_letters(word):
    return [float(word.count(letter)) for letter in "abcde"]


@dataclasses.dataclass(frozen=True)
class LetterCounts(ft.Inputs):
    """A new input kind that uses every export hook."""

    name = "letter_counts"

    def decode(self, word):
        return np.array(count_letters(word), np.float32)

    def get_onnx_inputs(self, batch):
        return {"counts": batch}

    def get_onnx_config(self):
        return {"alphabet_file": "alphabet.txt"}

    def create_onnx_files(self):
        return {"alphabet.txt": b"abcde"}

    def create_onnx_script(self):
        expression = '{"counts": list(map(count_letters, words))}'
        return PreprocessScript("words", "Count the letters.", expression, [count_letters])


@pytest.fixture(scope="module")
def letter_run_directory(tmp_path_factory):
    words = ["".join(letters) for letters in np.random.default_rng(0).choice(list("abcde"), (40, 12))]
    data = (words, [word.count("a") + 0.5 for word in words])
    return ft.fine_tune(
        data, create_mlp(), tmp_path_factory.mktemp("run"), inputs=LetterCounts(), **ONE_EPOCH
    ).folder


def test_registered_input_kind_predicts_and_exports(letter_run_directory, tmp_path, monkeypatch):
    monkeypatch.setitem(INPUTS, LetterCounts.name, LetterCounts)
    run = ft.load(letter_run_directory, create_mlp())
    assert run.export(tmp_path) == "onnx"
    words = ["abba", "decade"]
    preprocess = runpy.run_path(str(tmp_path / "preprocess.py"))["preprocess"]
    assert_close(
        run_export(tmp_path, preprocess(words))[:, 0], np.array([row.value for row in run.predict(words)])
    )
    config = json.loads((tmp_path / "config.json").read_bytes())
    assert config["inputs"] == ["counts"]
    assert (tmp_path / config["alphabet_file"]).read_text() == "abcde"


def test_file_of_an_input_kind_is_not_overwritten(letter_run_directory, tmp_path):
    (tmp_path / "alphabet.txt").write_text("custom")
    with pytest.raises(ft.InputError, match=r"already has alphabet\.txt"):
        ft.load(letter_run_directory, create_mlp(), inputs=LetterCounts()).export(tmp_path)
