"""Builds reports from synthetic results, and parses them."""

import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
from scipy.special import softmax

from flaxtune.report.run import write_run_report
from flaxtune.tasks.classification import Classification
from flaxtune.tasks.metrics.classification import compute_split_summary

SVG_NAMESPACE = "{http://www.w3.org/2000/svg}"
MARKUP_TEXT = "_\"'><x y=1>$\\q$&猫"  # has the special characters of HTML and of matplotlib's math text


class ParsedPage(HTMLParser):
    """The source, the visible text, the element names and the attributes of an HTML file."""

    def __init__(self, file):
        super().__init__()
        self.element_names = set()
        self.attributes = []
        self._text_nodes = []
        self.source = file.read_text(encoding="utf-8")
        self.feed(self.source)
        self.text = " ".join(" ".join(self._text_nodes).split())

    def handle_starttag(self, tag, attributes):
        self.element_names.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self._text_nodes.append(data)

    def list_urls(self):
        """Return every URL in an attribute or in CSS."""
        attribute_urls = [value for key, value in self.attributes if key.endswith(("src", "href"))]
        return attribute_urls + re.findall(r"url\((.*?)\)", self.source)


def list_svg_texts(svg):
    """Return the content of each text element of `svg`."""
    return [element.text for element in ElementTree.fromstring(svg).iter(SVG_NAMESPACE + "text")]


def get_plot_texts(directory, name):
    """Return the texts of the plot `name` of the report in `directory`."""
    return list_svg_texts((directory / "plots" / f"{name}.svg").read_bytes())


def make_epoch_record(epoch, train_loss=1.0, val_loss=1.0, **overrides):
    """Return a record of metrics.jsonl. Epoch 0 is a head fit."""
    return {
        "epoch": epoch,
        "phase": min(epoch, 1),
        "solved": epoch == 0,
        "relative": False,
        "rates": {"head": 1e-3 * epoch},
        "train_loss": train_loss,
        "train_accuracy": 0.9,
        "val_loss": val_loss,
        "val_accuracy": 0.85,
        "seconds": 2.0 + epoch,
        **overrides,
    }


def sample_logits(class_count):
    """Return the logits and the labels of 200 examples."""
    rng = np.random.default_rng(0)
    labels = rng.integers(class_count, size=200)
    return rng.normal(size=(200, class_count)) + 2 * np.eye(class_count)[labels], labels


def render_run_page(directory, classes, history, suffix="plain", **overrides):
    """Write and parse the report of a classifier. Each user-provided name in it ends with `suffix`."""
    logits, labels = sample_logits(len(classes))
    summary = {
        "data": f"data{suffix}",
        "model": f"model{suffix}",
        "classes": classes,
        "val": compute_split_summary(logits[labels > 0], labels[labels > 0], classes) | {"examples": 100},
        "test": compute_split_summary(logits, labels, classes) | {"examples": 200},
        "task": "classification",
        "selected": {"epoch": history[-1]["epoch"], "phase": history[-1]["phase"], "metric": "macro_f1"},
        "groups": [
            {"name": f"group{suffix}", "parameters": 1500, "moved": 0.0},
            {"name": "head", "parameters": 10, "moved": None},
        ],
        "notes": [f"note{suffix}"],
        "seconds": 9.8,
        "cost": {"flops": 3e12, "peak_memory": None, "trainable_parameters": 10},
        **overrides,
    }
    example = (f"file{suffix}", np.zeros((8, 8, 3), np.uint8))
    task = Classification(tuple(classes))
    sections = task.sections(summary["test"] or summary["val"], softmax(logits, axis=1), labels)
    return ParsedPage(write_run_report(directory, summary, history, task, sections, lambda index: example))


def make_grid_rows(suffix="plain"):
    """Return the result rows and the histories of a comparison in which every third run failed."""
    completed = {"status": "done", "lr": 1e-3, "seconds": 5.0, "flops": 1e12, "peak_memory": None, "steps": 8}
    failed = {"status": "failed", "error": f"e{suffix}"}
    rows = [
        {"data": data, "fold": None, "schedule": schedule, "seed": seed, "run": f"{data}/{schedule}/{seed}"}
        | (completed | {"val_accuracy": 0.8 + seed / 100} if seed < 2 else failed)
        for data in (f"data{suffix}", "other")
        for schedule in ("full", suffix)
        for seed in range(3)
    ]
    return rows, {row["run"]: [make_epoch_record(epoch) for epoch in range(2 + row["seed"])] for row in rows}
