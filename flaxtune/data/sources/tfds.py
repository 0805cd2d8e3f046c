"""Reading a prepared tensorflow-datasets (TFDS) dataset, without TensorFlow or network access."""

import os
from pathlib import Path
from typing import Any

from flaxtune.data.example import SPLITS, Source, format_names, parse_split_name
from flaxtune.data.settings import Reading
from flaxtune.data.sources.python import open_indexed
from flaxtune.errors import InputError
from flaxtune.system.extras import require_extra

_INFO_FILE = "dataset_info.json"
_TFDS_SETTINGS = frozenset({"group_column", "tfds_train", "tfds_val", "tfds_test"})


def open_tfds(name: str, reading: Reading) -> Source:
    """Return the examples of a dataset that is prepared in the ArrayRecord format.

    Args:
        name: the dataset's directory, or NAME[/CONFIG][:VERSION] under $TFDS_DATA_DIR.
        reading: names the features, and the TFDS splits or slices to use.
    """
    tfds = require_extra("tensorflow_datasets", "tfds", f"Reading tfds:{name}")
    directory = _find_dataset_directory(name)
    try:
        builder = tfds.builder_from_directory(directory)
    except Exception as error:  # TFDS has no specific exception type for corrupt metadata
        raise InputError(f"{directory} is not a complete TFDS dataset: {error}") from None
    info = builder.info
    if not info.available_file_formats() & tfds.core.FileFormat.with_random_access():
        raise InputError(
            f"{directory} is in the TFRecord format, which has no random access. "
            f"{_format_build_hint(info.name)}"
        )
    image_key = reading.image_column
    label_key = reading.label_column
    if image_key not in info.features or label_key not in info.features:
        raise InputError(
            f"{info.name} has the features {format_names(sorted(info.features.keys()))}, "
            f"not {image_key!r} and {label_key!r}. Set image_column and label_column."
        )
    class_names = getattr(info.features[label_key], "names", ())
    # Images stay encoded, so that reading the labels is fast, and so that they decode as files do.
    is_image_feature = isinstance(info.features[image_key], tfds.features.Image)
    decoders = {image_key: tfds.decode.SkipDecoding()} if is_image_feature else None

    tfds_splits = _select_tfds_splits(info, reading)
    examples = []
    notes = []
    for split, tfds_split in tfds_splits.items():
        try:
            records = builder.as_data_source(split=tfds_split, decoders=decoders)
            if split == "test" and class_names and len(records) and records[0][label_key] == -1:
                notes.append(f"The {tfds_split} split of {info.name} has no labels, and is not used.")
                continue
            split_source = open_indexed(records, reading, class_names)
        except Exception as error:  # an invalid slice alone can raise three exception types
            raise InputError(
                f"Cannot read {tfds_split!r} of {info.name}, whose splits are {format_names(info.splits)}: "
                f"{error}"
            ) from None
        # A single split is left unassigned, so that it is divided into train, val and test later.
        assigned_split = split if len(tfds_splits) > 1 else None
        examples += [
            example._replace(name=f"{tfds_split}/{example.name}", split=assigned_split)
            for example in split_source.examples
        ]
        notes += [f"{tfds_split}: {note}" for note in split_source.notes]
    return Source(
        f"tfds:{info.full_name}",
        examples,
        notes=tuple(notes),
        class_order=tuple(class_names),
        applicable_settings=_TFDS_SETTINGS,
    )


def _select_tfds_splits(info: Any, reading: Reading) -> dict[str, str]:
    """Map each of train, val and test that is available to a TFDS split string, such as "train[:80%]"."""
    requested_splits = dict(
        zip(SPLITS, (reading.tfds_train, reading.tfds_val, reading.tfds_test), strict=True)
    )
    default_splits = {parse_split_name(name): name for name in info.splits}
    if reading.tfds_train is None and "train" not in default_splits and len(info.splits) == 1:
        return {"train": next(iter(info.splits))}
    # A TFDS split that the user has sliced or reassigned is not also used as a default.
    referenced_names = {
        term.partition("[")[0].strip()
        for tfds_split in filter(None, requested_splits.values())
        for term in tfds_split.split("+")
    }
    tfds_splits = {}
    for split, requested_split in requested_splits.items():
        if requested_split:
            tfds_splits[split] = requested_split
        elif split in default_splits and default_splits[split] not in referenced_names:
            tfds_splits[split] = default_splits[split]
    if "train" not in tfds_splits:
        raise InputError(
            f"Set tfds_train to the split or slice of {info.name} to train on, such as 'train[:80%]'. "
            f"Its splits are {format_names(info.splits)}."
        )
    return tfds_splits


def _find_dataset_directory(name: str) -> Path:
    """Return the directory of the latest prepared version of `name`, a path or NAME[/CONFIG][:VERSION].

    `tfds.builder` is avoided, because it queries cloud storage for a dataset that is not prepared.
    """
    data_directory = Path(os.environ.get("TFDS_DATA_DIR", "~/tensorflow_datasets")).expanduser()
    candidates = (Path(name).expanduser(), data_directory / name.replace(":", "/")) if name else ()
    for candidate in candidates:
        if (candidate / _INFO_FILE).is_file():
            return candidate
        info_files = [*candidate.glob(f"*/{_INFO_FILE}"), *candidate.glob(f"*/*/{_INFO_FILE}")]
        versions = [file.parent for file in info_files if file.parent.name.replace(".", "").isdecimal()]
        datasets = sorted({str(version.parent) for version in versions})
        if len(datasets) > 1:
            raise InputError(
                f"{candidate} contains several datasets. Pass one after tfds: {format_names(datasets)}."
            )
        if versions:
            return max(versions, key=lambda version: [int(number) for number in version.name.split(".")])
    raise InputError(
        f"tfds:{name} is neither the directory of a prepared dataset nor a dataset in {data_directory}. "
        f"{_format_build_hint(name)}"
    )


def _format_build_hint(name: str) -> str:
    return (
        "Prepare it once as ArrayRecord, in a separate environment:\n"
        "  pip install tensorflow tensorflow-datasets apache-beam mlcroissant importlib_resources Pillow\n"
        f"  tfds build {name} --file_format=array_record --data_dir=NEW_DIR "
        """--download_config='{"try_download_gcs": false}'\n"""
        f"Then pass tfds:NEW_DIR/{name.replace(':', '/')} as the data."
    )
