"""An unknown setting gets a suggestion by meaning."""

import pytest

import flaxtune as ft
from flaxtune.config.schema import parse_config


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("learning_rate", "lr"),
        ("output_dir", "out"),
        ("num_train_epochs", "epochs"),
        ("per_device_train_batch_size", "batch_size"),
        ("gradient_accumulation_steps", "accumulate"),
        ("max_grad_norm", "clip_norm"),
        ("model_name_or_path", "model"),
        ("max_seq_length", "max_tokens"),
        ("validation_split", "split.val"),
        ("label_column", "reading.label_column"),
        ("batch_sise", "batch_size"),
    ],
)
def test_an_unknown_key_suggests_the_setting_with_its_meaning(key, expected):
    with pytest.raises(ft.InputError, match=f"no setting '{key}'. The nearest is '{expected}'"):
        parse_config(None, {key: 1})
