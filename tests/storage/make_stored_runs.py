"""Write the fixtures of test_stored_runs.py with the installed flaxtune.

    python -m tests.storage.make_stored_runs tests/storage/format4

Run it once for each new run directory format. Never regenerate a released format: its files are the
evidence of what that release wrote. Commit only the runs that exercise what the format changed.
The output directory gets:

    data/, models/        synthetic inputs and random starting models
    NAME/run/             a run directory, or a comparison
    NAME/expected.json    the `arguments` of the call that wrote it, and the results
    NAME/*.tar.xz         the run directory and the starting model of each of COMPRESSED_RUNS

All paths are relative to the output directory. flaxtune writes absolute paths, so `remove_absolute_paths`
rewrites them. It makes the only change to what flaxtune wrote, apart from deleting the lock files.
"""

import argparse
import contextlib
import csv
import json
import shutil
import signal
import tarfile
import tempfile
import zlib
from pathlib import Path

import numpy as np
from PIL import Image
from safetensors.numpy import save_file

import flaxtune as ft
from flaxtune.models.families.convnext import ConvNeXtFamily
from flaxtune.models.families.efficientnet import EfficientNetFamily
from flaxtune.models.families.resnet import ResNetFamily
from flaxtune.models.families.vit import ViTFamily
from flaxtune.models.pretrained_config import Card
from flaxtune.models.weight_mapping import (
    convert_to_torch_tensors,
    get_calibrated_weights,
    get_weight_variables,
)
from tests.helpers.tiny_models import CLASSES, WORDS, create_random_model, write_tiny_bert
from tests.storage.recording import (
    ABSTAIN_ACCURACY,
    get_history,
    get_inputs,
    get_predictions,
    get_result,
)

COLORS = {"red": (1, 0, 0), "green": (0, 1, 0), "blue": (0, 0, 1), "yellow": (1, 1, 0)}
SPLIT_SIZES = {"train": 9, "val": 4, "test": 2}  # examples per class
MEAN = (0.5, 0.45, 0.4)
STD = (0.25, 0.24, 0.23)
WEIGHT_PERIOD = 61
TEXT_SUFFIXES = {".csv", ".html", ".json", ".jsonl", ".txt", ".yaml"}

IMAGE_INPUTS = "data/image_inputs.json"
TEXT_INPUTS = "data/text_inputs.json"
IMAGES = {"data": "data/images"}
TEXTS = {"data": "data/texts.csv"}
MULTILABEL = {"data": "data/targets.csv", "task": "multilabel", "target": ["red", "green", "blue"]}
REGRESSION = {"data": "data/targets.csv", "task": "regression", "target": ["brightness", "contrast"]}
TRAINING = {"batch_size": 8, "select": "loss", "seed": 3}
FITTED_HEAD = {"schedule": [{"rates": {"head": 0}, "solve": True}]}
FULL = {**TRAINING, "schedule": "full", "epochs": 3, "lr": 0.003, "batch_size": 4}
AUGMENT = {"flip": True, "flip_vertical": True, "crop": 0.7, "turns": True, "colour": 0.2}

FINISHED_RUNS = {
    "bert_normalized": {**TEXTS, **TRAINING, "model": "models/bert", "epochs": 1, "max_tokens": 12},
    "text_wide": {**TEXTS, "model": "models/roberta", "schedule": "quick"},
    "image_wide": {**IMAGES, "model": "models/resnet", "schedule": "quick"},
    "vit_lora": {
        **IMAGES,
        **TRAINING,
        "model": "models/dinov2",
        "schedule": "lora",
        "epochs": 2,
        "lora": {"rank": 2, "alpha": 6.0},
        "image_size": [16, 24],
        "crop_mode": "center",
        "crop_pct": 0.8,
    },
    "vit_weight_average": {
        **IMAGES,
        **FULL,
        "model": "models/vit",
        "epochs": 2,
        "weight_average": 0.6,
        "label_smoothing": 0.05,
        "class_weights": {"red": 2.0, "green": 1.0, "blue": 0.5},
    },
    "warm_start": {**TRAINING, "data": "data/four_classes.csv", "model": "vit_weight_average/run"},
    "vit_regression": {**REGRESSION, **TRAINING, "model": "models/vit", "epochs": 1},
    "convnext_multilabel": {**MULTILABEL, **FITTED_HEAD, "model": "convnext_multilabel/model"},
    "efficientnet": {**IMAGES, **FITTED_HEAD, "model": "efficientnet/model"},
}
# The smallest members of these families take 14 MB and 2 MB uncompressed.
COMPRESSED_RUNS = ("convnext_multilabel", "efficientnet")
STOPPED_RUNS = {
    "stopped_images": {
        **IMAGES,
        **FULL,
        "model": "models/vit",
        "augment": AUGMENT,
        "dropout": 0.2,
        "weight_average": 0.6,
    },
    "stopped_text": {**TEXTS, **FULL, "model": "models/roberta"},
    "stopped_multilabel": {**MULTILABEL, **FULL, "model": "models/dinov2", "augment": {"flip": True}},
}
COMPARISON = {
    **IMAGES,
    "model": "models/vit",
    "batch_size": 8,
    "select": "loss",
    "epochs": 1,
    "schedules": ["full", "linear_probe"],
    "seeds": 2,
    "compare": {"rate_factors": [1.0], "further_rates": 0},
}


def write_json(file, value):
    Path(file).write_text(json.dumps(value, indent=1) + "\n", "utf-8")


def write_table(file, rows):
    with open(file, "w", newline="", encoding="utf-8") as stream:
        writer = csv.DictWriter(stream, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def write_image(file, pixels):
    """Enlarge `pixels` to a size that no model reads, so that resizing affects predictions."""
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.astype(np.uint8)).resize((42, 36), Image.Resampling.NEAREST).save(file)


def write_image_data():
    rng = np.random.default_rng(0)
    class_rows = []
    target_rows = []
    for label, channels in COLORS.items():
        directory = "added_images" if label == "yellow" else "images"
        for split, count in SPLIT_SIZES.items():
            for index in range(count):
                pixels = rng.integers(0, 160, (6, 7, 3)) + rng.integers(50, 96) * np.array(channels)
                name = f"{directory}/{split}/{label}/{index}.png"
                write_image(Path("data", name), pixels)
                class_rows.append({"image": name, "label": label, "split": split})
                indicators = dict(zip(MULTILABEL["target"], channels, strict=True))
                statistics = {"brightness": round(pixels.mean(), 2), "contrast": round(pixels.std(), 2)}
                target_rows.append({"image": name, **indicators, **statistics})
    write_table("data/four_classes.csv", class_rows)
    write_table("data/targets.csv", target_rows)  # no split column, so flaxtune computes the splits
    write_image(Path("data/blank.png"), np.zeros((6, 7, 3)))
    test_images = sorted(file.as_posix() for file in Path("data").glob("*/test/*/*.png"))
    write_json(IMAGE_INPUTS, [*test_images, "data/blank.png"])


def write_text_data():
    """The lengths vary, so that batches are grouped by length and some texts are truncated."""
    rng = np.random.default_rng(1)
    rows = []
    for label in WORDS[:3]:
        for split, count in SPLIT_SIZES.items():
            for _ in range(count):
                fillers = rng.choice(WORDS[3:], rng.integers(3, 14)).tolist()
                words = rng.permutation(fillers + [label] * len(fillers))
                rows.append({"text": " ".join(words), "label": label, "split": split})
    write_table("data/texts.csv", rows)
    test_texts = [row["text"] for row in rows if row["split"] == "test"]
    write_json(TEXT_INPUTS, [*test_texts, "Unknown words only"])


def write_timm_model(directory, architecture, *, is_periodic=False, kernel_gain=1.0):
    """With `is_periodic`, each tensor repeats WEIGHT_PERIOD values, so that the files compress."""
    model = create_random_model(architecture)
    for path, variable in get_weight_variables(model).items():
        value = np.asarray(variable.get_value())
        if is_periodic:
            value = np.resize(value.ravel()[:WEIGHT_PERIOD], value.shape)
        variable.set_value(value * kernel_gain if path.endswith("kernel") else value)
    ft.write_timm(model, Card(architecture, 32, "bicubic", 1.0, MEAN, STD), CLASSES, directory)


def write_transformers_vit(directory):
    """Only the transformers layout can hold a non-default LayerNorm `eps`."""
    architecture = ViTFamily(1, 12, 3, 20, 8, 32, eps=0.05)
    arrays = get_calibrated_weights(create_random_model(architecture))
    config = {
        "model_type": "vit",
        "num_hidden_layers": architecture.depth,
        "hidden_size": architecture.width,
        "num_attention_heads": architecture.head_count,
        "intermediate_size": architecture.mlp_width,
        "patch_size": architecture.patch_size,
        "image_size": architecture.image_size,
        "layer_norm_eps": architecture.eps,
    }
    directory.mkdir(parents=True)
    write_json(directory / "config.json", config)
    write_json(directory / "preprocessor_config.json", {"size": 32, "image_mean": MEAN, "image_std": STD})
    tensors = convert_to_torch_tensors(arrays, architecture, "transformers")
    save_file({name: tensor.copy() for name, tensor in tensors.items()}, directory / "model.safetensors")


def write_models():
    write_tiny_bert("models/bert", eps=0.01, pooling="cls", normalize=True)
    write_tiny_bert("models/roberta", "roberta", eps=0.02, padding_id=1)
    write_transformers_vit(Path("models/vit"))
    write_timm_model("models/dinov2", ViTFamily(1, 12, 2, 36, 8, 32, layer_scale=True, register_count=4))
    write_timm_model("models/resnet", ResNetFamily(18, 2, is_resnet_d=True))
    write_timm_model("convnext_multilabel/model", ConvNeXtFamily("atto"), is_periodic=True)
    # With a kernel_gain of 1, the features vary between images by little more than rounding errors.
    mobilenet = EfficientNetFamily("mobilenetv3_small_050")
    write_timm_model("efficientnet/model", mobilenet, is_periodic=True, kernel_gain=1.3)


def get_inputs_file(arguments):
    return TEXT_INPUTS if arguments["data"] == TEXTS["data"] else IMAGE_INPUTS


def write_finished_run(name, arguments):
    ft.fine_tune(**arguments, out=f"{name}/run", quiet=True)
    run = ft.load(f"{name}/run")
    inputs_file = get_inputs_file(arguments)
    expected = {
        "arguments": arguments,
        "inputs_file": inputs_file,
        "result": get_result(run, inputs_file),
        "evaluation": run.evaluate(arguments["data"]),
    }
    if run.summary["task"] == "classification":
        expected["abstaining"] = run.predict(get_inputs(inputs_file), abstain=ABSTAIN_ACCURACY)
    write_json(f"{name}/expected.json", expected)


def write_stopped_run(name, arguments, temporary_directory):
    def stop_in_second_epoch(record):
        if record["step"] == next(step["step"] for step in steps if step["epoch"] == 2):
            signal.raise_signal(signal.SIGTERM)

    steps = []
    uninterrupted = ft.fine_tune(
        **arguments, out=temporary_directory / name, on_step=steps.append, quiet=True
    )
    with contextlib.suppress(KeyboardInterrupt):
        ft.fine_tune(**arguments, out=f"{name}/run", on_step=stop_in_second_epoch, quiet=True)
    stopped = ft.load(f"{name}/run")
    resumed_steps = []
    copy = shutil.copytree(stopped.folder, temporary_directory / f"{name}_resumed")
    ft.fine_tune(**arguments, out=copy, on_step=resumed_steps.append, quiet=True)
    remaining_steps = steps[-len(resumed_steps) :]
    assert resumed_steps == remaining_steps, f"{name} does not resume exactly"
    assert steps[-len(resumed_steps) - 1]["epoch"] == resumed_steps[0]["epoch"], f"{name} is not mid-epoch"
    inputs_file = get_inputs_file(arguments)
    expected = {
        "arguments": arguments,
        "inputs_file": inputs_file,
        "stopped": {"history": get_history(stopped), "predictions": get_predictions(stopped, inputs_file)},
        "remaining_steps": remaining_steps,
        "result": get_result(uninterrupted, inputs_file),
    }
    write_json(f"{name}/expected.json", expected)


def record_continuation(name, key, arguments, output_directory):
    """Train in `output_directory`, and add the result to the expected.json of `name` under `key`."""
    expected = json.loads(Path(name, "expected.json").read_text("utf-8"))
    run = ft.fine_tune(**arguments, out=output_directory, quiet=True)
    expected[key] = {"arguments": arguments, "result": get_result(run, expected["inputs_file"])}
    write_json(f"{name}/expected.json", expected)


def record_continuations(temporary_directory):
    for name in ("bert_normalized", "vit_weight_average"):
        arguments = FINISHED_RUNS[name] | {"epochs": FINISHED_RUNS[name]["epochs"] + 1}
        copy = shutil.copytree(f"{name}/run", temporary_directory / f"{name}_extended")
        record_continuation(name, "extended", arguments, copy)
    # Only the new class, so that the result also depends on the stored features of the absent classes.
    arguments = {**TRAINING, "data": "data/added_images", "model": "vit_weight_average/run"}
    record_continuation("vit_weight_average", "warm_start", arguments, temporary_directory / "warm_start")


def write_comparison():
    comparison = ft.compare(**COMPARISON, out="comparison/run", quiet=True)
    assert not comparison.failed, comparison.rows
    directories = sorted(file.parent for file in Path("comparison/run").rglob("summary.json"))
    expected = {
        "arguments": COMPARISON,
        "inputs_file": IMAGE_INPUTS,
        "rows": comparison.rows,
        "runs": {path.as_posix(): get_result(ft.load(path), IMAGE_INPUTS) for path in directories},
    }
    write_json("comparison/expected.json", expected)


def remove_absolute_paths(output_directory):
    prefix = f"{output_directory}/".encode()
    for file in sorted(path for path in output_directory.rglob("*") if path.is_file()):
        content = file.read_bytes()
        if file.name == ".lock":
            file.unlink()
        elif prefix in content:
            assert file.suffix in TEXT_SUFFIXES, f"{file} is binary and contains an absolute path"
            file.write_bytes(content.replace(prefix, b""))
            if file.name == "commit_success.txt":
                update_checksum(file)


def update_checksum(file):
    """Orbax writes its directory into commit_success.txt, whose CRC32 is in the checkpoint's seal.json."""
    manifest_file = file.parents[1] / "seal.json"
    manifest = json.loads(manifest_file.read_bytes())
    manifest["content"]["files"][f"{file.parent.name}/{file.name}"] = zlib.crc32(file.read_bytes())
    manifest["crc32"] = zlib.crc32(json.dumps(manifest["content"]).encode())
    manifest_file.write_text(json.dumps(manifest), "utf-8")


def compress_directory(directory):
    """Replace `directory` with an archive that records no owner and no modification time."""

    def clear_metadata(member):
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    with tarfile.open(directory.with_suffix(".tar.xz"), "w:xz") as archive:
        archive.add(directory, directory.name, filter=clear_metadata)
    shutil.rmtree(directory)


def main():
    parser = argparse.ArgumentParser(description="Write stored runs and their expected results.")
    parser.add_argument("output_directory", type=Path, help="must not exist")
    output_directory = parser.parse_args().output_directory.resolve()
    output_directory.mkdir(parents=True)
    with contextlib.chdir(output_directory), tempfile.TemporaryDirectory() as temporary_directory:
        write_image_data()
        write_text_data()
        write_models()
        for name, arguments in FINISHED_RUNS.items():
            write_finished_run(name, arguments)
        for name, arguments in STOPPED_RUNS.items():
            write_stopped_run(name, arguments, Path(temporary_directory))
        record_continuations(Path(temporary_directory))
        write_comparison()
    remove_absolute_paths(output_directory)
    for name in COMPRESSED_RUNS:
        compress_directory(output_directory / name / "run")
        compress_directory(output_directory / name / "model")


if __name__ == "__main__":
    main()
