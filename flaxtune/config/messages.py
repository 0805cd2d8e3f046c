"""Error messages for invalid settings."""

import dataclasses
import difflib
import re
import typing
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from flaxtune.errors import format_close_matches

# The names that other libraries use for each setting, without underscores.
_SYNONYMS = {
    "lr": "learningrate|baselr|maxlr|lrmax|initiallr",
    "out": "out(put)?(dir|directory|path|folder)?|(save|log|run|checkpoint|work|defaultroot)(dir|path)",
    "epochs": "(n|num|max|numtrain)epochs?",
    "batch_size": "bs|batch|(perdevice|pergpu)?(train|eval|global)?batchsize",
    "accumulate": "grad(ient)?accum(ulation)?(steps)?|accumulategradbatches|accum(ulation)?steps",
    "clip_norm": "maxgradnorm|gradientclipval|gradclip(norm)?|clipgrad(norm)?",
    "weight_decay": "wd",
    "precision": "mixedprecision|amp|fp16|bf16|dtype",
    "model": "modelname(orpath)?|backbone|arch(itecture)?|pretrained|checkpoint",
    "data": "data(set|dir|path)|train(file|data|dir)",
    "image_size": "imgsize|imgsz|inputsize|resolution|size",
    "max_tokens": "max(seq)?len(gth)?|seqlen(gth)?",
    "schedule": "(lr)?scheduler(type)?|lrschedule|freeze|strategy",
    "schedule.warmup": "warmup(ratio|steps|epochs)?",
    "schedule.patience": "(earlystopping)?patience|earlystop(ping)?",
    "schedule.decay": "(lr)?layerdecay|llrd",
    "select": "metric|monitor|metricforbestmodel",
    "seed": "random(seed|state)",
    "optimizer": "opt|optim",
    "weight_average": "(model)?ema(decay)?",
    "minutes": "maxtime|timelimit|timebudget|timeout",
    "tensorboard": "logger|reportto",
    "split.val": "val(id|idation)?(split|size|pct|fraction)",
    "split.test": "test(split|size|pct|fraction)",
    "split.folds": "(k|n|num)folds?|cv",
    "reading.label_column": "labelcol",
    "lora.rank": "lora(r|rank)",
}


def list_section_keys(schema: type[BaseModel], key: str) -> list[str]:
    """Return the keys nested in the setting `key`, or an empty list if it is no section."""
    annotation = schema.model_fields[key].annotation if key in schema.model_fields else None
    if key == "schedule":  # a new schedule replaces the previous one as a whole
        return []
    for field_type in typing.get_args(annotation) or [annotation]:
        if dataclasses.is_dataclass(field_type):
            return [field.name for field in dataclasses.fields(field_type)]
        if isinstance(field_type, type) and issubclass(field_type, BaseModel):
            return list(field_type.model_fields)
    return []


def format_validation_error(error: Mapping[str, Any], schema: type[BaseModel]) -> str:
    """Return the message for one entry of pydantic's `ValidationError.errors()`."""
    key = ".".join(str(part) for part in error["loc"] if "[" not in str(part))
    if error["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        return f"There is no setting {key!r}. The nearest is {_suggest_key(key, schema)}."
    if error["type"] == "value_error":
        return f"{key}: {error['ctx']['error']}".removeprefix(": ")
    return f"The setting {key} is {error['input']!r:.80}. {error['msg']}."


def _suggest_key(key: str, schema: type[BaseModel]) -> str:
    """Return the setting with the same meaning, else a nested one of that name, else the closest spelling."""
    compact_key = re.sub(r"[_-]", "", key).lower()
    for setting, pattern in _SYNONYMS.items():
        if re.fullmatch(pattern, compact_key):
            return repr(setting)
    nested_keys = [
        f"{section}.{name}" for section in schema.model_fields for name in list_section_keys(schema, section)
    ]
    leaf_names = [nested_key.partition(".")[2] for nested_key in nested_keys]
    matches = difflib.get_close_matches(key, leaf_names, 1, cutoff=0.9)
    candidates = [nested_key for nested_key in nested_keys if nested_key.partition(".")[2] in matches]
    return format_close_matches(key, candidates or [*schema.model_fields, *nested_keys], n=1)
