"""Small data sets with targets for each task, and functions that parse them."""

import numpy as np
from scipy.special import expit

from flaxtune.data.settings import Reading
from flaxtune.tasks.sources import open_for_task, open_with_task
from tests.helpers.toy_runs import SIZE

PRIMARY_METRICS = {"multilabel": "mean_average_precision", "regression": "r2"}
TEXT_READING = Reading(text_column="text")


def make_color_data(count, seed=0, size=SIZE):
    """Return images, and targets by task name.

    The three labels say which color channels are bright. The regression targets are affine functions of them.
    """
    rng = np.random.default_rng(seed)
    is_bright = rng.random((count, 3)) < 0.4
    images = (rng.integers(0, 100, (count, size, size, 3)) + 140 * is_bright[:, None, None]).astype(np.uint8)
    values = is_bright * [900, 0.02, -5] + [4000, 0, 1.5]
    return images, {"multilabel": is_bright.astype(int), "regression": values}


def sample_multilabel_logits(count=400, seed=0):
    """Return calibrated logits for three labels of decreasing prevalence, and their targets."""
    rng = np.random.default_rng(seed)
    logits = 2 * rng.standard_normal((count, 3)) - [0, 1, 3]
    return logits, (rng.random((count, 3)) < expit(logits)).astype(np.float32)


def parse_text_data(task_type, data, target=None, outputs=()):
    """Return a task with the data's outputs, unless `outputs` is given, and the source with its targets."""
    source = open_for_task(task_type(outputs), data, TEXT_READING, target)
    task = task_type(outputs or task_type().get_output_names(source))
    return task, task.parse_targets(source)


def infer_task_name(data, target=None):
    """Return the name of the task that is inferred for text data with the `target` columns."""
    task, _ = open_with_task(data, None, TEXT_READING, target, has_custom_loss=False)
    return task.name
