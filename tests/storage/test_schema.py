"""Stored keys are explicit, so that neither a rename nor an unknown key can change a stored model."""

import dataclasses
import json

import pytest

import flaxtune as ft
from flaxtune.storage.model_spec import parse_model_spec, serialize_model_spec
from flaxtune.storage.run_directory import RunDirectory
from flaxtune.storage.schema import CODE_FIELDS, STORED_KEYS, get_stored_keys
from tests.helpers.toy_runs import STORED_RUNS_DIRECTORY

RECORD_FILES = sorted(STORED_RUNS_DIRECTORY.glob("format*/**/run.json"))
BERT_RECORD_FILE = STORED_RUNS_DIRECTORY / "format3/bert_normalized/run/run.json"


@pytest.mark.parametrize("cls", STORED_KEYS)
def test_each_table_maps_every_field_of_its_class(cls):
    field_names = {field.name for field in dataclasses.fields(cls)} - CODE_FIELDS
    assert set(get_stored_keys(cls).values()) == field_names


@pytest.mark.parametrize("file", RECORD_FILES, ids=lambda file: str(file.relative_to(STORED_RUNS_DIRECTORY)))
def test_a_stored_model_spec_survives_serialization(file):
    spec = RunDirectory(file.parent).read_model_spec()
    assert parse_model_spec(json.loads(json.dumps(serialize_model_spec(spec)))) == spec


@pytest.mark.parametrize("section", ["task", "inputs", "architecture"])
def test_serialization_writes_the_keys_and_values_that_format_3_stored(section):
    expected = json.loads(BERT_RECORD_FILE.read_bytes())["blueprint"][section]
    actual = serialize_model_spec(RunDirectory(BERT_RECORD_FILE.parent).read_model_spec())[section]
    assert {key: actual[key] for key in expected} == expected


@pytest.mark.parametrize(
    "key_path", [[], ["blueprint", "task"], ["blueprint", "inputs"], ["blueprint", "architecture"]]
)
def test_an_unknown_key_is_an_error(key_path, tmp_path):
    record = json.loads(BERT_RECORD_FILE.read_bytes())
    section = record
    for key in key_path:
        section = section[key]
    section["normalized"] = True
    (tmp_path / "run.json").write_text(json.dumps(record))
    with pytest.raises(ft.InputError, match="stores the key 'normalized'"):
        ft.load(tmp_path)
