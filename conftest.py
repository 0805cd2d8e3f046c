"""Configuration of the doctests in flaxtune/. tests/conftest.py configures the other tests."""

import re

import pytest

LOADS_PRETRAINED_MODEL = re.compile(r"\b(fine_tune|compare|load_pretrained|audit|plan|lr_find)\(")


def pytest_collection_modifyitems(items):
    """Mark the doctests that load a pretrained model, since a doctest cannot have a decorator."""
    for item in items:
        examples = item.dtest.examples if isinstance(item, pytest.DoctestItem) else []
        if any(LOADS_PRETRAINED_MODEL.search(example.source) for example in examples):
            item.add_marker(pytest.mark.network)
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def doctest_working_directory(request, tmp_path_factory, monkeypatch):
    """Run all doctests in one temporary directory, so that a run which several of them use trains once."""
    if isinstance(request.node, pytest.DoctestItem):
        directory = tmp_path_factory.getbasetemp() / "examples"
        directory.mkdir(exist_ok=True)
        monkeypatch.chdir(directory)
