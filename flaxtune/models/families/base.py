"""The base class of pretrained model families, and checks for their configs."""

import abc
import dataclasses
import re
from typing import Any, ClassVar, Literal, Self

import numpy as np
from flax import nnx

from flaxtune.data.settings import Size
from flaxtune.errors import InputError

TensorNaming = Literal["timm", "transformers"]  # the library whose tensor names a weights file uses
RenameRules = dict[str, str]  # regular expression -> replacement, applied in order
Tensors = dict[str, np.ndarray]

_TRAINING_ONLY_ARGUMENT = re.compile(r"num_classes|zero_init_last|\w*drop\w*_rate")


@dataclasses.dataclass(frozen=True)
class Family(abc.ABC):
    """A family of pretrained architectures, such as ResNet.

    An instance is one architecture: its fields specify a model except for the number of outputs, and a run
    stores them. A new image family is a frozen dataclass that extends this class, and a new text family one
    that extends `TextFamily`. List it in `registry.FAMILIES`.

    Attributes:
        name: the family's identifier in run.json.
        members: the timm `architecture` and transformers `model_type` values that error messages suggest.
    """

    name: ClassVar[str]
    members: ClassVar[tuple[str, ...]]

    @classmethod
    def from_timm(cls, config: dict[str, Any]) -> Self | None:
        """Return the architecture of a timm config.json, or None if it belongs to another family."""
        return None

    @classmethod
    def from_transformers(cls, config: dict[str, Any]) -> Self | None:
        """Return the architecture of a transformers config.json, or None if it belongs to another family."""
        return None

    def to_timm(self, model: nnx.Module) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the family's entries of a timm config.json, and those of its `pretrained_cfg`.

        Raise `InputError` if timm cannot reproduce `model`.
        """
        raise InputError(f"timm has no architecture of the family {self.name!r}.")

    @abc.abstractmethod
    def build(self, output_count: int) -> nnx.Module:
        """Return the model with placeholder weights. It has `stages`, the last of which is `head`."""

    @abc.abstractmethod
    def get_tensor_rules(self, naming: TensorNaming) -> RenameRules:
        """Return the rules that map a variable's dotted path to its tensor name in a weights file."""

    def select_tensors(self, tensors: Tensors, naming: TensorNaming) -> Tensors:
        """Return the `tensors` of a weights file without those that the model does not use."""
        return tensors

    def round_image_size(self, size: Size) -> Size:
        """Return the largest image size, up to `size`, at which the model reads every pixel."""
        return size

    def with_image_size(self, size: Size) -> Self:
        """Return this architecture for images of `size`."""
        return self

    def adapt_tensor(self, path: str, tensor: np.ndarray, source: Self) -> np.ndarray:
        """Convert the variable at `path` from `source`, which is this architecture at another image size."""
        return tensor


def check_config_values(config: dict[str, Any], **expected: Any) -> None:
    """Raise `InputError` if `config` sets a key of `expected` to another value. Absent keys are accepted."""
    for key, value in expected.items():
        if config.get(key, value) != value:
            raise InputError(f"it has {key}={config[key]!r}, and only {value!r} is supported.")


def check_timm_arguments(config: dict[str, Any], global_pool: str, supported: tuple[str, ...] = ()) -> None:
    """Raise `InputError` if a timm config changes the model's function in an unsupported way.

    Args:
        config: the content of config.json.
        global_pool: the pooling that the family implements.
        supported: the keys of `model_args` that the family applies.
    """
    arguments = config.get("model_args") or {}
    check_config_values(config | arguments, global_pool=global_pool, in_chans=3)
    known_keys = ("global_pool", "in_chans", *supported)
    unsupported = {
        key: value
        for key, value in arguments.items()
        if key not in known_keys and not _TRAINING_ONLY_ARGUMENT.fullmatch(key)
    }
    if unsupported:
        raise InputError(f"its model_args {unsupported} change the architecture {config['architecture']}.")


def check_dimensions(architecture: Family, *dimensions: Any, is_valid: bool = True) -> None:
    """Raise `InputError` unless `is_valid` holds and all `dimensions` are positive integers."""
    if not (is_valid and all(isinstance(dimension, int) and dimension > 0 for dimension in dimensions)):
        raise InputError(f"{architecture} has invalid dimensions, so it cannot be built.")
