"""Files that a user keeps in a run's `checkpoints` directory are never listed, changed or deleted."""

import shutil

import numpy as np
import pytest

from flaxtune.errors import InputError
from flaxtune.storage.checkpoints import Checkpoints
from flaxtune.storage.progress import TrainingProgress
from tests.helpers.toy_runs import read_file_contents, train_toy_model

PARTS = {"model": {"a": np.ones(2, np.float32)}}
PROGRESS = TrainingProgress(epoch_step=1)
CHECKPOINT_NAME = PROGRESS.checkpoint_name


@pytest.fixture
def checkpoints(tmp_path):
    checkpoints = Checkpoints(tmp_path / "checkpoints")
    checkpoints.save(PROGRESS, PARTS)
    return checkpoints


@pytest.mark.parametrize(
    "name", [f"{CHECKPOINT_NAME}.keep", f"{CHECKPOINT_NAME} copy", "2024-backup", "00099-0000000"]
)
def test_renamed_copy_is_not_listed_resumed_or_deleted(checkpoints, name):
    copy_path = shutil.copytree(checkpoints.directory / CHECKPOINT_NAME, checkpoints.directory / name)
    original_contents = read_file_contents(copy_path)
    assert checkpoints.list_names() == [CHECKPOINT_NAME]
    assert checkpoints.recover_progress()[0].checkpoint_name == CHECKPOINT_NAME
    checkpoints.delete_all_except([])
    assert list(checkpoints.directory.iterdir()) == [copy_path]
    assert read_file_contents(copy_path) == original_contents


def test_symlink_with_a_checkpoint_name_is_not_followed(checkpoints, tmp_path):
    link = checkpoints.directory / CHECKPOINT_NAME
    target = link.rename(tmp_path / "target")
    link.symlink_to(target)
    original_contents = read_file_contents(target)
    assert checkpoints.recover_progress() == (None, [])
    with pytest.raises(InputError, match="training did not write"):
        checkpoints.save(PROGRESS, PARTS)
    assert link.is_symlink()
    assert read_file_contents(target) == original_contents


def test_user_files_remain_when_their_checkpoint_is_deleted(checkpoints):
    names = (f"{CHECKPOINT_NAME}/notes", "20240-0000001/a", "00007-0000000")
    user_files = [checkpoints.directory / name for name in names]
    for file in user_files:
        file.parent.mkdir(exist_ok=True)
        file.write_text("user data")
    checkpoints.delete_all_except([])
    assert read_file_contents(checkpoints.directory) == dict.fromkeys(user_files, b"user data")


def test_temporary_files_of_a_killed_process_are_deleted(checkpoints):
    directory = checkpoints.directory / CHECKPOINT_NAME
    (directory / "seal.json").rename(directory / ".seal.json.123.part")
    (directory / "optimizer.orbax-checkpoint-tmp").mkdir()
    assert checkpoints.recover_progress() == (None, [])
    assert not directory.exists()


@pytest.mark.slow
def test_copies_made_during_training_are_kept(tmp_path):
    checkpoints = Checkpoints(tmp_path / "checkpoints")
    copied_contents = {}

    def copy_newest_checkpoint(record):
        newest = checkpoints.directory / checkpoints.list_names()[-1]
        copied_contents.update(read_file_contents(shutil.copytree(newest, f"{newest}.keep")))

    train_toy_model(tmp_path, on_epoch=copy_newest_checkpoint)
    assert copied_contents
    assert copied_contents.items() <= read_file_contents(tmp_path).items()
