"""No command overwrites an earlier result, or mistakes a URL for a local path."""

from pathlib import Path

import pytest

import flaxtune as ft
from tests.helpers.toy_runs import (
    SIZE,
    StagedToyModel,
    make_image_arrays,
    read_file_contents,
    train_toy_model,
)


def run_audit(seed, **settings):
    return ft.audit(
        make_image_arrays(30, seed), model=StagedToyModel(), image_size=SIZE, quiet=True, **settings
    )


@pytest.mark.slow
def test_a_run_without_out_finds_its_directory_and_overwrites_no_other(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = train_toy_model(None, schedule="linear_probe", epochs=1)
    expected = read_file_contents(first.folder)
    names = [train_toy_model(None, schedule="linear_probe", epochs=epochs).folder.name for epochs in (2, 1)]
    assert names == ["python-dict-2", "python-dict"]
    assert read_file_contents(first.folder) == expected


def test_a_directory_with_unrelated_files_is_rejected_and_unchanged(tmp_path):
    (tmp_path / "config.yaml").write_text("unrelated")
    with pytest.raises(ft.InputError, match="already holds other files"):
        train_toy_model(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["unrelated"]


def test_a_read_only_directory_is_named_in_the_error(tmp_path, monkeypatch):
    def deny_permission(*_, **__):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(Path, "mkdir", deny_permission)  # File permissions do not stop root.
    with pytest.raises(ft.InputError, match=r"Cannot write to .*run: Permission denied"):
        train_toy_model(tmp_path / "run")


def test_an_audit_takes_the_next_unused_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = run_audit(seed=0)
    expected = read_file_contents(first.folder)
    second = run_audit(seed=1)
    assert second.folder.name == f"{first.folder.name}-2"
    assert read_file_contents(first.folder) == expected


def test_an_audit_rejects_a_directory_that_holds_another(tmp_path):
    run_audit(seed=0, out=tmp_path)
    expected = read_file_contents(tmp_path)
    with pytest.raises(ft.InputError, match="already holds other files"):
        run_audit(seed=1, out=tmp_path)
    assert read_file_contents(tmp_path) == expected


@pytest.mark.parametrize("function_name", ["fine_tune", "audit", "compare", "lr_find"])
@pytest.mark.parametrize("url", ["gs://bucket/run", "s3://bucket/run", Path("gs://bucket/run")])
def test_a_url_is_rejected_as_the_output_directory(function_name, url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ft.InputError, match="is a URL"):
        getattr(ft, function_name)(make_image_arrays(30), model=StagedToyModel(), out=url, image_size=SIZE)
    assert not list(tmp_path.iterdir())
