from pathlib import Path

import pytest


@pytest.fixture
def write_text_files(tmp_path, monkeypatch):
    """Change to a temporary directory, and return a function that writes a dict of path to text there."""
    monkeypatch.chdir(tmp_path)

    def write_text_files(contents, encoding="utf-8"):
        for name, content in contents.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(content, encoding)

    return write_text_files
