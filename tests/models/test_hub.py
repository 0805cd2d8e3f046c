"""Resolving model names and downloading files, with a mock in place of the hub's download function."""

import shutil
from pathlib import Path
from unittest import mock

import huggingface_hub
import pytest
from huggingface_hub import constants, errors

from flaxtune.errors import InputError
from flaxtune.models.pretrained_config import download_model
from tests.helpers.tiny_models import write_tiny_vit


@pytest.fixture
def mock_download(tmp_path, monkeypatch):
    """Replace `hf_hub_download` with a mock that copies from its `source_directory` to an empty cache."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    source_directory = write_tiny_vit(tmp_path / "source")

    def copy_to_cache(name, file_name, revision):
        repository = tmp_path / "cache" / f"models--{name.replace('/', '--')}"
        for subdirectory in ("refs", "snapshots/abc"):
            (repository / subdirectory).mkdir(parents=True, exist_ok=True)
        (repository / "refs/main").write_text("abc")
        return shutil.copy(source_directory / file_name, repository / "snapshots/abc")

    download = mock.Mock(side_effect=copy_to_cache, source_directory=source_directory)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return download


def get_requested_files(mock_download):
    return [call.args[1] for call in mock_download.call_args_list]


def test_model_is_downloaded_once(mock_download):
    assert download_model("owner/model") == download_model("owner/model")
    assert get_requested_files(mock_download) == ["config.json", "model.safetensors"]


def test_failed_download_is_reported_and_completes_on_retry(mock_download):
    weights_path = mock_download.source_directory / "model.safetensors"
    backup_path = weights_path.rename("backup")
    with pytest.raises(InputError, match=r"download of model\.safetensors from the hub failed"):
        download_model("owner/model")
    backup_path.rename(weights_path)
    assert (download_model("owner/model") / "model.safetensors").is_file()


def test_weights_of_an_unsupported_architecture_are_not_downloaded(mock_download):
    (mock_download.source_directory / "config.json").write_text('{"architecture": "regnety_004"}')
    with pytest.raises(InputError, match=r"owner/model.*regnety_004"):
        download_model("owner/model")
    assert get_requested_files(mock_download) == ["config.json"]


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (errors.LocalEntryNotFoundError("no route"), "no route"),
        (RuntimeError("peer closed"), "peer closed"),
        (errors.RepositoryNotFoundError("404", response=mock.MagicMock()), "no such model"),
        (errors.RemoteEntryNotFoundError("404", response=mock.MagicMock()), "has no config.json"),
    ],
)
def test_hub_error_gives_the_cause_and_suggests_a_local_directory(mock_download, error, cause):
    mock_download.side_effect = error
    with pytest.raises(InputError, match=rf"(?s){cause}.*local directory"):
        download_model("owner/model")


@pytest.mark.parametrize("name", ["runs/typo", "./x", "../x", "/x/y", "a/b/c", "resnet18", "", Path("a/b")])
def test_missing_path_is_not_sent_to_the_hub(mock_download, name):
    Path("runs").mkdir()
    with pytest.raises(InputError, match="no model directory"):
        download_model(name)
    assert not mock_download.called


def test_local_directory_is_returned_unchanged(mock_download):
    assert download_model("source") == Path("source")


def test_file_path_is_rejected(mock_download):
    with pytest.raises(InputError, match="is a file"):
        download_model("source/model.safetensors")
