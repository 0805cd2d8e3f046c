import pytest

from flaxtune.data.settings import Augment, Budget, Preprocess, Reading, Splitting
from flaxtune.errors import InputError


@pytest.mark.parametrize(
    ("settings_class", "values"),
    [
        (Reading, {"group_pattern": "("}),
        (Splitting, {"val": 15}),
        (Splitting, {"test": 0.9}),
        (Splitting, {"fold": 1}),
        (Preprocess, {"size": 0}),
        (Preprocess, {"value_range": (1, 1), "size": 8}),
        (Augment, {"views": 0}),
        (Budget, {"memory_gb": float("nan")}),
    ],
)
def test_error_names_the_invalid_setting(settings_class, values):
    with pytest.raises(InputError, match=next(iter(values))):
        settings_class(**values)
