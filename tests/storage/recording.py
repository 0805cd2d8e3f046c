"""The values that make_stored_runs.py records and test_stored_runs.py compares, from the public API."""

import json
from pathlib import Path

ABSTAIN_ACCURACY = 0.7  # the highest multiple of 0.1 that 12 validation examples allow
EMBEDDING_COLUMN_COUNT = 16


def get_inputs(inputs_file):
    """Read the texts or image paths in `inputs_file`. Paths are relative to the working directory."""
    return json.loads(Path(inputs_file).read_text("utf-8"))


def convert_to_json(value):
    return json.loads(json.dumps(value))


def get_history(run):
    return [{key: value for key, value in record.items() if key != "seconds"} for record in run.history]


def get_predictions(run, inputs_file):
    inputs = get_inputs(inputs_file)
    return {
        "classes": list(run.classes),
        "is_wide": run.is_wide,
        "rows": convert_to_json(run.predict(inputs)),
        "outputs": run.outputs(inputs).tolist(),
        "embeddings": run.embed(inputs)[:, :EMBEDDING_COLUMN_COUNT].tolist(),
    }


def get_result(run, inputs_file):
    """Return what training determines: the metrics of each epoch, the best checkpoint and its predictions."""
    return {
        "history": get_history(run),
        "selected": run.summary["selected"],
        "predictions": get_predictions(run, inputs_file),
    }
