"""Every file name and key of a run directory, and the serializer that maps keys to Python attributes.

The keys are the storage format, so they never change. Renaming an attribute changes only its table entry.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from flaxtune.data.settings import Augment, Preprocess
from flaxtune.errors import InputError
from flaxtune.inputs.base import Inputs
from flaxtune.inputs.image import Images
from flaxtune.inputs.specs import ArraySpec
from flaxtune.inputs.text import Texts
from flaxtune.models.families.bert import BertFamily
from flaxtune.models.families.convnext import ConvNeXtFamily
from flaxtune.models.families.efficientnet import EfficientNetFamily
from flaxtune.models.families.resnet import ResNetFamily
from flaxtune.models.families.text import TextFamily
from flaxtune.models.families.vit import ViTFamily
from flaxtune.models.pooling import ProjectionSpec
from flaxtune.storage.progress import TrainingProgress
from flaxtune.tasks.base import Task
from flaxtune.tasks.classification import Classification
from flaxtune.tasks.multilabel import Multilabel
from flaxtune.tasks.regression import Regression

FORMAT = 4

RECORD_FILE = "run.json"
CONFIG_FILE = "config.yaml"
SPLITS_FILE = "splits.csv"
HISTORY_FILE = "metrics.jsonl"
PREDICTIONS_FILE = "predictions.csv"
SUMMARY_FILE = "summary.json"
REPORT_FILE = "report.html"
EXEMPLARS_FILE = "reminders.npz"
ABSTENTION_FILE = "familiar.npz"
LOCK_FILE = ".lock"
CHECKPOINTS_DIRECTORY = "checkpoints"


@dataclasses.dataclass(frozen=True)
class RunRecord:
    """The content of run.json.

    Attributes:
        identity: the settings and digests that a resumed run must match.
        model_spec: the serialized `ModelSpec`, in the layout of `format`.
        time_budget_settings: the settings that `minutes` chose.
        is_sharded: whether the weights were sharded when the run last trained.
    """

    identity: dict[str, Any]
    model_spec: dict[str, Any]
    time_budget_settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    is_sharded: bool = False
    format: int = FORMAT


def _map_keys(same_names: str, **renamed: str) -> dict[str, str]:
    """Return stored key -> attribute, from keys that equal their attribute and from `key="attribute"`."""
    return {name: name for name in same_names.split()} | renamed


# A class also has the keys of its base classes. A class without a table, such as a user's task, is stored
# under its field names.
STORED_KEYS: dict[type, dict[str, str]] = {
    RunRecord: _map_keys(
        "format identity", blueprint="model_spec", chosen="time_budget_settings", sharded="is_sharded"
    ),
    TrainingProgress: _map_keys(
        "phase epoch step phase_step epoch_step loss_weight first_loss seconds flops peak_memory history",
        state_phase="optimizer_phase",
        sums="totals",
    ),
    Task: _map_keys("outputs"),
    Classification: _map_keys(
        "label_smoothing class_weights", weight_of_class="per_class_weights", absent="absent_indices"
    ),
    Multilabel: _map_keys("prevalences", absent="absent_indices"),
    Regression: _map_keys("means lower_limits upper_limits", spreads="scales"),
    Inputs: _map_keys("form array_specs"),
    ArraySpec: _map_keys("path dtype shape"),
    Images: _map_keys("preprocess mean std augment column", grey="is_grayscale"),
    Texts: _map_keys("tokenizer max_tokens column prompt noise_length"),
    Preprocess: _map_keys(
        "size interpolation crop_mode crop_pct value_range",
        peaks="peak_range",
        takes_8_bits="accepts_8_bit",
        deep_colour="full_color_depth",
    ),
    Augment: _map_keys("flip flip_vertical crop turns colour views"),
    ResNetFamily: _map_keys("depth width", d="is_resnet_d"),
    ViTFamily: _map_keys(
        "depth width image_size eps layer_scale antialias",
        heads="head_count",
        hidden="mlp_width",
        patch="patch_size",
        registers="register_count",
    ),
    ConvNeXtFamily: _map_keys("", size="variant"),
    EfficientNetFamily: _map_keys("", design="variant"),
    BertFamily: _map_keys(
        "depth width eps padding_id pooling projections truncate_dim prompt_length",
        kind="model_type",
        heads="head_count",
        hidden="mlp_width",
        vocabulary="vocabulary_size",
        positions="position_count",
        types="token_type_count",
        normalised="normalize",
    ),
    ProjectionSpec: _map_keys("in_features out_features bias activation use_residual normalize_input"),
}
_NESTED_TYPES: dict[tuple[type, str], type] = {
    (Inputs, "array_specs"): ArraySpec,
    (Images, "preprocess"): Preprocess,
    (Images, "augment"): Augment,
    (TextFamily, "projections"): ProjectionSpec,
}
# The arrays of .npz files and of a checkpoint's kernel head. `data.splitting.history` has those of seen.npz.
EXEMPLAR_KEYS = _map_keys("features labels class_counts", body="backbone_hash", contents="content_hashes")
ABSTENTION_KEYS = _map_keys("confidence points", right="is_correct")
NORMALIZER_KEYS = _map_keys(
    "mean", rooted="sqrt_mask", spread="scale", early="early_stage_mask", early_share="early_stage_weight"
)
NORMALIZER_PREFIX = "space."  # of those keys in a checkpoint
QUADRATIC_HEAD_KEYS = _map_keys("basis quadratic linear bias")
LANDMARK_HEAD_KEYS = _map_keys("landmarks coefficients bias")
CODE_FIELDS = {"loss", "own_metrics"}  # fields of a task that hold functions, which are never stored


def get_stored_keys(cls: type) -> dict[str, str]:
    """Return stored key -> attribute for the dataclass `cls`."""
    keys: dict[str, str] = {}
    for base in reversed(cls.__mro__):
        keys |= STORED_KEYS.get(base, {})
    if cls in STORED_KEYS:
        return keys
    mapped = {*keys.values(), *(CODE_FIELDS if issubclass(cls, Task) else ())}
    return keys | {field.name: field.name for field in dataclasses.fields(cls) if field.name not in mapped}


def serialize_value(value: Any) -> Any:
    """Return `value` as JSON data, in which each dataclass is a dict of its stored keys."""
    if dataclasses.is_dataclass(value):
        keys = get_stored_keys(type(value))
        return {key: serialize_value(getattr(value, attribute)) for key, attribute in keys.items()}
    if isinstance(value, list | tuple):
        return [serialize_value(item) for item in value]
    return value


def parse_fields(cls: type, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the constructor arguments of `cls` from its stored keys. An unknown key is an error."""
    keys = get_stored_keys(cls)
    if unknown_keys := [key for key in stored if key not in keys]:
        raise InputError(
            f"The run stores the key {unknown_keys[0]!r}, which {cls.__name__} does not have. "
            "Open it with the flaxtune version and the code that wrote it, or restore it from a copy."
        )
    list_fields = {field.name for field in dataclasses.fields(cls) if field.default_factory is list}
    nested_types = {key: nested for (owner, key), nested in _NESTED_TYPES.items() if issubclass(cls, owner)}
    return {
        keys[key]: value if keys[key] in list_fields else _parse_value(value, nested_types.get(key))
        for key, value in stored.items()
    }


def _parse_value(value: Any, nested_type: type | None) -> Any:
    if isinstance(value, list):
        return tuple(_parse_value(item, nested_type) for item in value)
    return nested_type(**parse_fields(nested_type, value)) if nested_type else value
