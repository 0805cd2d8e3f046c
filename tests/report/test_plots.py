"""The plots and the thumbnails of reports."""

import base64
import io
import re
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import confusion_matrix

from flaxtune.report.confusion import find_confused_pairs, plot_confusion_matrix
from flaxtune.report.groups import plot_groups
from flaxtune.report.images import encode_thumbnail
from flaxtune.report.plots import plot_range_test
from tests.helpers.reports import SVG_NAMESPACE, get_plot_texts, list_svg_texts, make_epoch_record

pytestmark = pytest.mark.filterwarnings("error")

MATRIX = confusion_matrix([0, 0, 0, 0, 1, 1, 2], [0, 2, 2, 2, 1, 0, 2])
LEARNING_RATES = [1e-5, 1e-4, 1e-3, 1e-2, 0.1]
DIVERGING_LOSSES = [2.0, 1.5, 0.5, 1e9, float("nan")]


def list_rectangles(svg):
    return list(ElementTree.fromstring(svg).iter(SVG_NAMESPACE + "rect"))


def test_confused_pairs_are_sorted_by_count():
    assert find_confused_pairs(MATRIX) == [(0, 2, 3, 0.75), (1, 0, 1, 0.5)]


def test_confusion_matrix_has_a_row_for_each_true_class():
    rectangles = list_rectangles(plot_confusion_matrix(MATRIX, list("abc")))
    (cell,) = [rect for rect in rectangles if rect.findtext(SVG_NAMESPACE + "title") == "a → c: 3 (75.0%)"]
    assert (int(cell.get("x")), int(cell.get("y"))) == (2 * int(cell.get("width")), 0)


def test_large_confusion_matrix_keeps_the_most_confused_classes():
    matrix = np.eye(300, dtype=int)
    matrix[290, 170] = 3
    svg = plot_confusion_matrix(matrix, [f"c{index}" for index in range(300)])
    assert "c290 → c170: 3 (75.0%)" in svg and "50 of 300" in svg


@pytest.fixture
def groups_svg():
    groups = [
        {"name": "body", "parameters": 2000, "moved": 0.0123},
        {"name": "head", "parameters": 5, "moved": 2},
    ]
    history = [make_epoch_record(0), make_epoch_record(1, rates={"body": 1e-4, "head": 0.01}, relative=True)]
    return plot_groups(groups, history)


def test_groups_chart_labels_each_learning_rate_and_darkens_with_it(groups_svg):
    cells = [rect for rect in list_rectangles(groups_svg) if len(rect)]
    assert [cell[0].text for cell in cells] == ["frozen", "1e-4*", "head fit", "0.01*"]
    body_lightness, head_lightness = (int(re.findall(r"\d+", cell.get("fill"))[-1]) for cell in cells[1::2])
    assert body_lightness > head_lightness


def test_groups_chart_shows_parameter_counts_and_weight_changes(groups_svg):
    assert {"1.23%", "200%", "2 k"} <= set(list_svg_texts(groups_svg))


@pytest.mark.parametrize("channel_count", [1, 3])
def test_thumbnail_is_the_downscaled_image(channel_count):
    url = encode_thumbnail(np.full((300, 600, channel_count), 90, np.uint8))
    thumbnail = Image.open(io.BytesIO(base64.b64decode(url.split(",")[1])))
    np.testing.assert_allclose(thumbnail, np.full((128, 256, 3), 90), atol=1)


def test_range_test_plot_clips_a_diverging_loss(tmp_path):
    plot_range_test(tmp_path / "plots" / "lr.svg", LEARNING_RATES, DIVERGING_LOSSES, 3e-4)
    assert {"suggested learning rate: 3e-4", "1e-5", "1.0"} <= set(get_plot_texts(tmp_path, "lr"))


def test_range_test_plot_has_the_format_of_its_extension(tmp_path):
    plot_range_test(tmp_path / "lr.png", LEARNING_RATES, DIVERGING_LOSSES, None)
    with Image.open(tmp_path / "lr.png") as image:
        assert image.format == "PNG"


def test_plotting_changes_no_matplotlib_setting(tmp_path):
    original = matplotlib.rcParamsOrig
    plot_range_test(tmp_path / "lr.svg", LEARNING_RATES, DIVERGING_LOSSES, 3e-4)
    assert all(matplotlib.rcParams[key] == original[key] for key in original if key != "backend")
