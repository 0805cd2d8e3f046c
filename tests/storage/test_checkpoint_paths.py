"""Checkpoints under paths that contain glob characters."""

import numpy as np
import pytest

from flaxtune.errors import InputError
from flaxtune.storage import orbax_io
from flaxtune.storage.checkpoints import Checkpoints
from flaxtune.storage.progress import TrainingProgress
from tests.helpers.toy_runs import to_leaf_bytes

MODEL = {"block/0": np.arange(6, dtype=np.float32).reshape(2, 3), "frozen": np.ones(4), "step": np.array(3)}
FROZEN = {"frozen": MODEL["frozen"]}


def save_checkpoint(directory):
    Checkpoints(directory, FROZEN).save(TrainingProgress(), {"model": MODEL})


def assert_restores(directory):
    checkpoints = Checkpoints(directory)
    name = TrainingProgress().checkpoint_name
    assert checkpoints.read_progress(name).checkpoint_name == name
    assert to_leaf_bytes(checkpoints.restore(name, "model", MODEL)) == to_leaf_bytes(MODEL)


@pytest.mark.parametrize("name", ["project [2027]", "[a]", "open[", "run*", "run**", "why?", "{a,b} 100% #1"])
def test_checkpoint_restores_under_any_path_and_after_a_move(name, tmp_path):
    save_checkpoint(tmp_path / name / "checkpoints")
    assert_restores(tmp_path / name / "checkpoints")
    assert_restores((tmp_path / name).rename(tmp_path / "moved") / "checkpoints")


def test_unmerged_checkpoint_of_format_3_restores_unmodified(tmp_path, monkeypatch):
    directory = tmp_path / "project [2027]"
    with monkeypatch.context() as patch:
        patch.setattr("flaxtune.storage.checkpoints.write_arrays", orbax_io._create_checkpointer().save)
        save_checkpoint(directory)
    files_before = sorted(directory.rglob("*"))
    assert not list(directory.glob("*/model/manifest.ocdbt"))
    assert_restores(directory)
    assert sorted(directory.rglob("*")) == files_before


def test_unreadable_checkpoint_gets_no_manifest(tmp_path, monkeypatch):
    monkeypatch.setattr(orbax_io.glob, "escape", str)
    with pytest.raises(InputError, match="Cannot write the checkpoint"):
        save_checkpoint(tmp_path / "project [2027]")
    assert not list(tmp_path.rglob("seal.json"))
