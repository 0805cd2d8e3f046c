import pytest

from flaxtune.builder.arguments import parse_arguments
from flaxtune.builder.build import build_run
from flaxtune.execution.process_cache import ProcessCache
from flaxtune.system.console import Console
from tests.helpers.toy_runs import PHASES, SIZE, StagedToyModel, make_toy_data


@pytest.fixture
def build_toy_run():
    """A function that builds the run of `train_toy_model` without training it."""

    def build_with_defaults(model=None, data=None, cache=None):
        settings = {"image_size": SIZE, "batch_size": 8, "schedule": PHASES}
        request = parse_arguments(
            None, settings, data=data or make_toy_data(), model=model or StagedToyModel()
        )
        return build_run(request, cache or ProcessCache(), Console(quiet=True))

    return build_with_defaults
