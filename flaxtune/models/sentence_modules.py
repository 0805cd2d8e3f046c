"""The module pipeline that a sentence-transformers model lists in its modules.json."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

from flaxtune.errors import InputError
from flaxtune.models.families.base import check_config_values
from flaxtune.models.families.text import TextFamily
from flaxtune.models.hub import CONFIG_FILE, read_json, read_optional_json
from flaxtune.models.pooling import ACTIVATIONS, POOLING_FLAGS, ProjectionSpec

MODULES_FILE = "modules.json"
_EMBEDDING_KEY = "sentence_embedding"


class ModuleEntry(NamedTuple):
    """An entry of modules.json.

    Attributes:
        class_name: a class of sentence-transformers, or the full import path of any other class.
        path: the module's subdirectory.
    """

    class_name: str
    path: str


class Pipeline(NamedTuple):
    """An encoder and the modules that follow it.

    Attributes:
        architecture: the encoder, with `pooling`, `projections` and `normalize` set.
        dense_directories: the subdirectory of each projection's weights.
        include_prompt: whether pooling includes the tokens of the prompt.
    """

    architecture: TextFamily
    dense_directories: tuple[str, ...] = ()
    include_prompt: bool = True


def read_modules(directory: Path) -> list[ModuleEntry]:
    """Return the modules after the encoder that affect inference, starting with Pooling."""
    modules = [
        ModuleEntry(_get_class_name(entry["type"]), entry["path"])
        for entry in read_json(directory / MODULES_FILE)
    ]
    modules = [module for module in modules if module.class_name != "Dropout"]
    class_names = [module.class_name for module in modules]
    if class_names[:2] != ["Transformer", "Pooling"] or not set(class_names[2:]) <= {"Dense", "Normalize"}:
        raise InputError(
            f"its {MODULES_FILE} lists {', '.join(class_names)}. The supported modules are Transformer, then "
            "Pooling, then any number of Dense and Normalize."
        )
    if Path(modules[0].path) != Path():
        raise InputError(f"its Transformer module has path={modules[0].path!r}, and only '' is supported.")
    return modules[1:]


def read_pipeline(directory: Path, architecture: TextFamily) -> Pipeline:
    """Return the encoder `architecture` with the Pooling, Dense and Normalize modules of `directory`."""
    pooling_module, *modules = read_modules(directory)
    if modules and _is_exported_head(directory, modules[-1]):
        modules.pop()
    projections = {}
    is_normalized = False
    for module in modules:
        read_config = read_json if module.class_name == "Dense" else read_optional_json
        config = read_config(directory / module.path / CONFIG_FILE)
        settings = {key: value for key, value in config.items() if value is not None}
        check_config_values(settings, module_input_name=_EMBEDDING_KEY, module_output_name=_EMBEDDING_KEY)
        if module.class_name == "Dense":
            projections[module.path] = _parse_dense_config(config, normalize_input=is_normalized)
        is_normalized = module.class_name == "Normalize"
    pooling_config = read_json(directory / pooling_module.path / CONFIG_FILE)
    architecture = dataclasses.replace(
        architecture,
        pooling=_parse_pooling_config(pooling_config),
        projections=tuple(projections.values()),
        normalize=is_normalized,
    )
    return Pipeline(architecture, tuple(projections), pooling_config.get("include_prompt", True))


def _get_class_name(import_path: str) -> str:
    return import_path.rpartition(".")[2] if import_path.startswith("sentence_transformers.") else import_path


def _is_exported_head(directory: Path, module: ModuleEntry) -> bool:
    """Return whether `module` is the head of a flaxtune export, which is discarded on loading."""
    label_names = read_json(directory / CONFIG_FILE).get("label_names")
    if module.class_name != "Dense" or label_names is None:
        return False
    return read_json(directory / module.path / CONFIG_FILE)["out_features"] == len(label_names)


def _parse_dense_config(config: dict[str, Any], *, normalize_input: bool) -> ProjectionSpec:
    import_path = config.get("activation_function", "torch.nn.Tanh")
    activation = import_path.rpartition(".")[2]
    if not import_path.startswith("torch.nn.") or activation not in ACTIVATIONS:
        raise InputError(
            f"a Dense module has activation_function={import_path!r}. "
            f"The supported classes of torch.nn are {', '.join(ACTIVATIONS)}."
        )
    return ProjectionSpec(
        config["in_features"],
        config["out_features"],
        config.get("bias", True),
        activation,
        config.get("use_residual", False),
        normalize_input,
    )


def _parse_pooling_config(config: dict[str, Any]) -> str | tuple[str, ...]:
    """Return the pooling mode, or a tuple of several, from `pooling_mode` or from the legacy flags."""
    mode_by_flag = {flag: mode for mode, flag in POOLING_FLAGS.items()}
    # Known flags come first, in their concatenation order.
    flags = [key for key in mode_by_flag | config if key.startswith("pooling_mode_") and config.get(key)]
    pooling_mode = config.get("pooling_mode") or [mode_by_flag.get(flag, flag) for flag in flags] or "mean"
    modes = (pooling_mode,) if isinstance(pooling_mode, str) else tuple(pooling_mode)
    if not set(modes) <= POOLING_FLAGS.keys():
        raise InputError(
            f"it has pooling_mode={pooling_mode!r}. The supported modes are {', '.join(POOLING_FLAGS)}."
        )
    return modes[0] if len(modes) == 1 else modes
