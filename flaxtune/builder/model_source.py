"""Where a run's starting model comes from: a pretrained checkpoint, a parent run, or a custom module."""

import abc
import dataclasses
from pathlib import Path
from typing import ClassVar

from flax import nnx

from flaxtune.builder.arguments import Request
from flaxtune.builder.warm_start import ParentRun, open_parent_run
from flaxtune.config.schema import Config
from flaxtune.errors import InputError
from flaxtune.inputs.base import Inputs
from flaxtune.models.families.base import Family
from flaxtune.models.pretrained import convert_architecture, copy_without_calibration, load_pretrained
from flaxtune.models.pretrained_config import download_model, is_text_model, read_card
from flaxtune.models.provenance import get_origin
from flaxtune.storage.model_spec import ModelSpec

ModelDefaults = tuple[Inputs | None, Family | None]


@dataclasses.dataclass(frozen=True)
class ModelSource(abc.ABC):
    """The origin of a run's starting weights.

    Attributes:
        parent: the run that trained those weights, if any.
    """

    is_custom: ClassVar[bool] = False

    parent: ParentRun | None

    @abc.abstractmethod
    def get_text_column(self) -> str | None:
        """Return the default text column if the model reads text. No weights are downloaded."""

    @abc.abstractmethod
    def read_defaults(self, config: Config) -> ModelDefaults:
        """Return the inputs that the model was trained on, and its architecture, where those are known."""

    @abc.abstractmethod
    def load_model(self, spec: ModelSpec) -> nnx.Module:
        """Return a new module with the starting weights, and with the head that they came with."""


@dataclasses.dataclass(frozen=True)
class PretrainedSource(ModelSource):
    """A hub name, or a directory with a pretrained checkpoint."""

    name: str | Path

    def get_text_column(self) -> str | None:
        return "text" if is_text_model(self.name) else None

    def read_defaults(self, config: Config) -> ModelDefaults:
        card = read_card(download_model(self.name))
        return card.create_inputs(config.crop_mode), card.architecture

    def load_model(self, spec: ModelSpec) -> nnx.Module:
        model, card = load_pretrained(self.name, spec.inputs.settings.get("image_size"))
        if spec.architecture in (None, card.architecture):
            return model
        # A resumed run keeps the architecture that it recorded.
        return convert_architecture(model, card.architecture, spec.architecture)


@dataclasses.dataclass(frozen=True)
class ParentSource(ModelSource):
    """The best checkpoint of another run."""

    parent: ParentRun

    def get_text_column(self) -> str | None:
        return self.parent.model_spec.inputs.text_column

    def read_defaults(self, config: Config) -> ModelDefaults:
        return self.parent.model_spec.inputs, self.parent.model_spec.architecture

    def load_model(self, spec: ModelSpec) -> nnx.Module:
        model = self.parent.load_backbone()
        parent_architecture = self.parent.model_spec.architecture
        if spec.architecture and parent_architecture:
            return convert_architecture(model, parent_architecture, spec.architecture)
        return model


@dataclasses.dataclass(frozen=True)
class ModuleSource(ModelSource):
    """A module that the caller passed.

    Attributes:
        origin: the source that flaxtune loaded the module from, before the caller edited it.
    """

    is_custom = True

    module: nnx.Module
    origin: ModelSource | None

    def get_text_column(self) -> str | None:
        return self.origin.get_text_column() if self.origin else None

    def read_defaults(self, config: Config) -> ModelDefaults:
        return self.origin.read_defaults(config) if self.origin else (None, None)

    def load_model(self, spec: ModelSpec) -> nnx.Module:
        return copy_without_calibration(self.module)


def open_model_source(request: Request) -> ModelSource:
    """Return the source of the model that `request` names. No weights are read."""
    module = request.objects.model
    if module is None:
        return _open_named_source(request.config.model, request)
    origin_directory = get_origin(module)
    if origin_directory is None:
        return ModuleSource(None, module, None)
    if not origin_directory.is_dir():
        raise InputError(
            f"This module came from {origin_directory}, which no longer exists. "
            "Load it from its current path."
        )
    origin = _open_named_source(origin_directory, request)
    return ModuleSource(origin.parent, module, origin)


def _open_named_source(name: str | Path, request: Request) -> ModelSource:
    parent = open_parent_run(Path(name), request)
    return ParentSource(parent) if parent else PretrainedSource(None, name)
