"""Mistyped regression targets are reported or clipped, and heavy tails are accepted."""

import numpy as np
import pytest
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score

from flaxtune.data.settings import Reading
from flaxtune.errors import InputError
from flaxtune.tasks.outliers import CERTAIN, find_outliers
from flaxtune.tasks.regression import Regression
from flaxtune.tasks.sources import open_for_task

HEAVY_TAILED_SAMPLERS = {
    "log-normal": lambda rng, count: rng.lognormal(0, 2, count),
    "pareto": lambda rng, count: rng.pareto(1.2, count) + 1,
    "student": lambda rng, count: rng.standard_t(2, count),
    "zero-inflated": lambda rng, count: (rng.random(count) < 0.1) * rng.lognormal(3, 1.5, count),
    "counts": lambda rng, count: rng.negative_binomial(0.2, 0.02, count).astype(float),
    "zipf": lambda rng, count: rng.zipf(2.2, count).astype(float),
    "two modes": lambda rng, count: rng.normal(np.where(rng.random(count) < 0.4, 1000, 10)),
}


def parse_table(path, values, **reading):
    """Write and parse a table whose target `y` has the (row index, value) pairs `values`."""
    rows = [
        f"text {index},{index % 7},{value},{('train', 'val', 'test')[index % 3]}" for index, value in values
    ]
    path.write_text("\n".join(["text,x,y,split", *rows]))
    task = Regression(("x", "y"))
    return task, task.parse_targets(
        open_for_task(task, path, Reading(text_column="text", **reading), task.outputs)
    )


@pytest.mark.parametrize("name", HEAVY_TAILED_SAMPLERS)
@pytest.mark.parametrize("count", [30, 200, 2000])
def test_heavy_tails_are_not_rejected(name, count):
    rng = np.random.default_rng(count)
    rejection_count = sum(
        len(find_outliers(HEAVY_TAILED_SAMPLERS[name](rng, count), CERTAIN)) > 0 for _ in range(200)
    )
    assert rejection_count <= 1


@pytest.mark.parametrize(
    "errors",
    [{0: 99999}, {1: 31000}, {2: -5000}, {3: 5000, 4: 2e6, 5: -7000}, dict.fromkeys(range(20), -999)],
    ids=["train", "val", "test", "several", "sentinel"],
)
def test_outliers_are_rejected_with_their_lines(tmp_path, errors):
    values = dict(enumerate(np.random.default_rng(0).uniform(0, 31, 80))) | errors
    task, source = parse_table(tmp_path / "t.csv", values.items())
    with pytest.raises(InputError, match="allow_outliers") as error_info:
        task.check_trainable(source)
    for index in list(errors)[:3]:
        assert f"line {index + 2}: 'y' is {errors[index]:g}" in str(error_info.value)
    assert "'x'" not in str(error_info.value)


def test_allowed_outliers_are_still_reported(tmp_path):
    values = enumerate([99999, *np.random.default_rng(0).uniform(0, 31, 80)])
    task, source = parse_table(tmp_path / "t.csv", values, allow_outliers=True)
    task.check_trainable(source)
    assert "line 2: 'y' is 99999" in source.notes[0]


@pytest.mark.parametrize("error", [250, -300, 99999])
def test_one_error_in_training_does_not_degrade_the_fit(error):
    rng = np.random.default_rng(0)
    features = rng.random((160, 10))
    targets = 30 * features[:, :1] + rng.normal(0, 1, (160, 1))
    targets[0] = error
    task = Regression(("y",)).fit_to_targets(targets[:80], None)
    model = LinearRegression().fit(features[:80], task.get_training_targets(targets[:80]))
    predictions = task.compute_predictions(model.predict(features[80:]), task.default_calibration)
    assert r2_score(targets[80:], predictions) > 0.9


def test_clean_targets_are_not_clipped():
    targets = np.random.default_rng(0).lognormal(0, 1, (500, 1))
    task = Regression(("y",)).fit_to_targets(targets, None)
    np.testing.assert_allclose(
        task.get_training_targets(2 * targets), (2 * targets - targets.mean()) / targets.std(), atol=1e-5
    )
