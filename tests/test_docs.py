"""Tests that the manual's samples run, and that its links, reference and length stay valid."""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import flaxtune as ft
from flaxtune import cli
from flaxtune.builder.arguments import parse_arguments
from flaxtune.builder.build import build_run
from flaxtune.comparison.grid import list_grid_entries
from flaxtune.config.schema import parse_config
from flaxtune.data.sources import open_source
from flaxtune.execution.process_cache import ProcessCache
from flaxtune.system.console import Console
from flaxtune.training.messages import format_data_summary, format_phase_table
from tests.helpers.network import wrap_in_loopback_namespace
from tests.helpers.tiny_models import write_tiny_bert, write_tiny_vit
from tests.helpers.toy_runs import ROOT, get_subprocess_environment, write_photos

MAX_MANUAL_WORDS = 24_500
MANUAL_PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RESNET_GROUPS = ("stem", "layer1", "layer2", "layer3", "layer4", "head")
# The terms that an engineer would search for, and the guide that describes each feature.
SEARCH_TERM_PAGES = {
    "learning rate": "docs/schedules.md",
    "transfer learning": "README.md",
    "layer-wise learning rate decay": "docs/custom-training-loops.md",
    "early stopping": "docs/schedules.md",
    "gradient accumulation": "docs/configuration.md",
    "mixed precision": "docs/mixed-precision.md",
    "warm start": "docs/warm-starts.md",
    "multi-label": "docs/tasks.md",
    "k-fold cross-validation": "docs/splits.md",
    "few-shot": "docs/splits.md",
    "confusion matrix": "docs/evaluation.md",
    "confidence interval": "docs/evaluation.md",
    "data leakage": "docs/splits.md",
    "near-duplicate": "docs/splits.md",
    "label noise": "docs/evaluation.md",
    "out-of-distribution": "docs/evaluation.md",
    "saliency": "docs/evaluation.md",
    "deployment": "docs/export.md",
}
# Starts two tasks, as srun would. On the first call, both receive the signal that the script requests.
MOCK_SRUN = """
srun() {
    export SLURM_JOB_ID=7 SLURM_STEP_NODELIST=localhost SLURM_NTASKS=2 SLURM_LOCALID=0
    SLURM_PROCID=0 "$@" & first=$!
    SLURM_PROCID=1 "$@" & second=$!
    if [ ! -e run ]; then
        while [ ! -e run/metrics.jsonl ] && kill -0 $first; do sleep 0.05; done
        kill -TERM $first $second
    fi
    wait $first; echo $?; wait $second; echo $?
}
"""


def read_code_blocks(language, *page_patterns):
    text = "".join(page.read_text() for pattern in page_patterns for page in sorted(ROOT.glob(pattern)))
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def read_prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def prepare_tfds_sample(directory):
    builder_code, preparation_code = read_code_blocks("python", "docs/tfds.md")
    (directory / "my_photos.py").write_text(builder_code)
    subprocess.run([sys.executable, "-c", preparation_code], cwd=directory, check=True)


@pytest.fixture
def docs_workspace(tmp_path, monkeypatch):
    """Enter a directory with the files that the samples name. Tiny local models shadow the hub's."""
    write_tiny_vit(tmp_path / "timm/resnet18.tv_in1k")
    write_tiny_vit(tmp_path / "facebook/dinov2-small")
    write_tiny_bert(tmp_path / "sentence-transformers/all-MiniLM-L6-v2")
    shutil.copy(write_photos(tmp_path / "photos") / "test/red/0.png", tmp_path / "new.jpg")
    files = sorted((tmp_path / "photos").glob("*/*/*"))
    rows = [f"{file},{index % 2},{index % 3 // 2},{index % 5}\n" for index, file in enumerate(files)]
    (tmp_path / "leaves.csv").write_text("image,miner,rust,severity\n" + "".join(rows))
    rows = [f"{'very ' * (index // 2)}{word},{word}\n" for index, word in enumerate(["red", "blue"] * 7)]
    (tmp_path / "questions.csv").write_text("text,label\n" + "".join(rows))
    (tmp_path / "config.yaml").write_text("data: photos\nout: run\n")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def onnx_sample():
    """Return the namespace of the functions that the export guide defines."""
    namespace = {}
    exec("\n".join(read_code_blocks("python", "docs/export.md")), namespace)
    return namespace


def test_manual_is_within_word_limit():
    assert sum(len(page.read_text().split()) for page in MANUAL_PAGES) <= MAX_MANUAL_WORDS


@pytest.mark.parametrize(("term", "page"), SEARCH_TERM_PAGES.items())
def test_search_term_occurs_in_its_guide(term, page):
    assert term in read_prose(ROOT / page).lower()


def test_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


def test_links_have_targets():
    broken_links = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read_prose(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in list_anchors(target)):
                broken_links.append(f"{page.name}: {path}#{anchor}")
    assert broken_links == []


def test_pages_named_in_source_exist():
    source = "".join(file.read_text() for file in ROOT.glob("flaxtune/**/*.py"))
    assert [page for page in re.findall(r"docs/[\w-]+\.md", source) if not (ROOT / page).exists()] == []


def test_reference_matches_docstrings():
    generate_reference = runpy.run_path(ROOT / "docs/make_reference.py")["generate_reference"]
    assert generate_reference() == (ROOT / "docs/reference.md").read_text()


@pytest.mark.parametrize("base_class", [ft.Task, ft.Inputs])
def test_reference_documents_every_hook(base_class):
    reference = (ROOT / "docs/reference.md").read_text()
    section = reference.split(f"\n## {base_class.__name__}\n")[1].split("\n## ")[0]
    documented_names = set(re.findall(r"^- `(\w+)", section, re.MULTILINE))
    is_final = runpy.run_path(ROOT / "docs/make_reference.py")["is_final"]
    public_names = [name for name in dir(base_class) if not name.startswith("_")]
    assert {name for name in public_names if not is_final(getattr(base_class, name))} <= documented_names


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/custom-models.md",
        "docs/custom-training-loops.md",
        "docs/images.md",
        "docs/lora.md",
        "docs/mixed-precision.md",
        "docs/scanned-layers.md",
        pytest.param("docs/configuration.md", marks=pytest.mark.network),
        pytest.param("docs/models.md", marks=pytest.mark.network),
        pytest.param("docs/text.md", marks=pytest.mark.network),
    ],
)
def test_python_samples_print_documented_output(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_photos(tmp_path / "photos")
    code = "\n".join(read_code_blocks("python", page))
    assert code
    exec(code, {})
    output = capsys.readouterr().out
    expected_lines = re.findall(r"^print\(.*\)  # (.*)", code, re.MULTILINE)
    assert set(expected_lines) <= set(output.splitlines())
    if expected_output := "".join(read_code_blocks("text", page)):
        assert output == expected_output


def test_yaml_samples_are_valid_configs(tmp_path):
    blocks = read_code_blocks("yaml", "docs/*.md")
    assert blocks
    for block in blocks:
        (tmp_path / "config.yaml").write_text(block)
        config = parse_config(tmp_path / "config.yaml")
        assert config.build_schedule(RESNET_GROUPS)
        assert all(entry.config.build_schedule(RESNET_GROUPS) for entry in list_grid_entries(config))


@pytest.mark.slow
def test_tfds_sample_preserves_classes_and_splits(docs_workspace):
    prepare_tfds_sample(docs_workspace)
    source = open_source(f"tfds:{docs_workspace}/prepared/my_photos")
    assert source.class_order == ("blue", "green", "red")
    assert Counter(example.split for example in source.examples) == {"train": 36, "val": 9, "test": 9}


def test_unprepared_tfds_error_lists_documented_packages(tmp_path):
    (install_command,) = re.findall(r"pip install .*\n", "".join(read_code_blocks("sh", "docs/tfds.md")))
    with pytest.raises(ft.InputError, match=install_command):
        open_source(f"tfds:{tmp_path}")


@pytest.mark.slow
def test_shell_samples_succeed(docs_workspace, monkeypatch, capsys):
    prepare_tfds_sample(docs_workspace)
    # The other guides use the runs that schedules.md trains. A repeated command runs once.
    blocks = read_code_blocks("sh", "README.md", "docs/schedules.md", "docs/*.md")
    lines = re.findall(r"^flaxtune (.*)", "".join(blocks), re.MULTILINE)
    for arguments in dict.fromkeys(tuple(shlex.split(line, comments=True)) for line in lines):
        monkeypatch.setattr(sys, "argv", ["flaxtune", *arguments])
        assert cli.run_app() == 0, capsys.readouterr().err
    assert (docs_workspace / "exported/model.safetensors").is_file()
    assert (docs_workspace / "runs/photos-compare/results.csv").read_text().count("done") == 9


@pytest.mark.slow
@pytest.mark.multihost
def test_slurm_script_stops_on_signal_and_resumes(docs_workspace):
    (script,) = (block for block in read_code_blocks("sh", "docs/devices.md") if "srun" in block)
    environment = get_subprocess_environment()
    environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
    command = wrap_in_loopback_namespace("bash", "-c", MOCK_SRUN + script)

    interrupted = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert interrupted.stdout.split()[-2:] == ["130", "130"], interrupted.stderr

    resumed = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert resumed.stdout.split()[-2:] == ["0", "0"], resumed.stderr
    assert resumed.stderr.count("Resuming") == 1
    assert "2 x cpu" in resumed.stderr
    assert ft.load(docs_workspace / "run").summary["test"]["examples"] == 9


@pytest.mark.slow
@pytest.mark.network
def test_walkthrough_shows_actual_data_summary_and_phase_table(tmp_path):
    request = parse_arguments(ROOT / "experiments/quickstart.yaml", {"precision": "f32"}, out=tmp_path)
    # Both are printed before training, so building the run is enough.
    built_run = build_run(request, ProcessCache(), Console(quiet=True), compile_ahead=False)
    expected_summary, expected_table = read_code_blocks("text", "docs/walkthrough.md")
    summary = format_data_summary(built_run.data, built_run.runner)
    assert summary.startswith(expected_summary.split(" on 1 x cpu")[0])
    table = format_phase_table(built_run.runner.model, built_run.plan.phases[1])
    assert table.strip() == expected_table.strip()


@pytest.mark.slow
def test_onnx_sample_matches_image_run(docs_workspace, onnx_sample):
    run = ft.fine_tune("photos", "timm/resnet18.tv_in1k", schedule="quick", quiet=True)
    run.export("exported", "onnx")
    probabilities = onnx_sample["classify"]("new.jpg", "exported")
    expected = run.probabilities("new.jpg")[0]
    assert [probabilities[name] for name in run.classes] == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_onnx_sample_matches_text_run(docs_workspace, onnx_sample):
    run = ft.fine_tune(
        "questions.csv", "sentence-transformers/all-MiniLM-L6-v2", schedule="quick", quiet=True
    )
    run.export("exported", "onnx")
    texts = ["red", "very very blue"]
    actual = onnx_sample["compute_outputs"](texts, "exported")
    assert actual == pytest.approx(run.probabilities(texts), abs=1e-4)
