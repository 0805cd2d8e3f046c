"""The card of a text model, read from its tokenizer and sentence-transformers files."""

import dataclasses
from pathlib import Path
from typing import Any

from flaxtune.errors import InputError
from flaxtune.inputs.text import MAX_SAMPLE_LENGTH, Texts
from flaxtune.models.families.base import TensorNaming, check_config_values
from flaxtune.models.families.text import TextFamily
from flaxtune.models.hub import CONFIG_FILE, WEIGHTS_FILE, Snapshot, read_optional_json
from flaxtune.models.sentence_modules import MODULES_FILE, Pipeline, read_modules, read_pipeline
from flaxtune.models.tokenizer_config import configure_tokenizer

TOKENIZER_FILE = "tokenizer.json"
TOKENIZER_CONFIG_FILE = "tokenizer_config.json"
SENTENCE_CONFIG_FILE = "sentence_bert_config.json"
PIPELINE_CONFIG_FILE = "config_sentence_transformers.json"
# Early releases of sentence-transformers named the file after the encoder. The first that exists applies.
_SENTENCE_CONFIG_FILES = [
    f"sentence_{model_type}_config.json" for model_type in ("bert", "roberta", "distilbert", "xlm-roberta")
]
# Arguments of `from_pretrained` that do not change the function of a supported encoder.
_LOADING_ARGUMENTS = {"dtype", "torch_dtype", "attn_implementation", "add_pooling_layer", "trust_remote_code"}


@dataclasses.dataclass(frozen=True)
class TextCard:
    """A text model's architecture and tokenization settings.

    Attributes:
        architecture: the encoder, with its pooling and projections.
        tokenizer: the content of tokenizer.json, with the settings of the other config files applied.
        max_tokens: the length to which a text is truncated.
        naming: the library whose tensor names the weights file uses.
        prompt: a prefix for every text.
        dense_directories: the subdirectory with the weights of each of `architecture.projections`.
    """

    architecture: TextFamily
    tokenizer: str = dataclasses.field(repr=False)
    max_tokens: int
    naming: TensorNaming = "transformers"
    prompt: str = ""
    dense_directories: tuple[str, ...] = ()

    @property
    def checkpoint_architecture(self) -> TextFamily:
        """The architecture of the weights file."""
        return self.architecture

    @property
    def module_directories(self) -> dict[str, str]:
        """The subdirectories with additional weights, by the prefix to add to their tensor names."""
        return {f"pool.projections.{index}.": path for index, path in enumerate(self.dense_directories)}

    def create_inputs(self, crop_mode: str | None) -> Texts:
        """Return the inputs that the model was trained on."""
        return Texts(self.tokenizer, self.max_tokens, prompt=self.prompt, noise_length=MAX_SAMPLE_LENGTH)

    def resized(self, size: object) -> "TextCard":
        """Return this card. Raise `InputError` unless the image size, `size`, is None."""
        if size is not None:
            raise InputError(f"This model reads text, so it takes no image size, but image_size is {size!r}.")
        return self


def download_text_files(snapshot: Snapshot, architecture: TextFamily) -> None:
    """Download every file that `read_text_card` reads, and the weights of the Dense modules."""
    if snapshot.download_optional_file(MODULES_FILE):
        snapshot.download_optional_file(PIPELINE_CONFIG_FILE)
        for file_name in _SENTENCE_CONFIG_FILES:
            if snapshot.download_optional_file(file_name):
                break
    if _has_pipeline(snapshot.directory):
        for module in read_modules(snapshot.directory):
            if module.class_name != "Normalize":
                snapshot.download_file(f"{module.path}/{CONFIG_FILE}")
        for path in read_pipeline(snapshot.directory, architecture).dense_directories:
            snapshot.download_file(f"{path}/{WEIGHTS_FILE}")
    snapshot.download_optional_file(TOKENIZER_CONFIG_FILE)
    snapshot.download_file(TOKENIZER_FILE)


def read_text_card(directory: Path, architecture: TextFamily) -> TextCard:
    """Return the card of the text model in `directory`, whose encoder is `architecture`.

    Each setting that changes the model's function is either applied, or named in an `InputError`.
    """
    if not (directory / TOKENIZER_FILE).is_file():
        raise InputError(f"it has no {TOKENIZER_FILE}. Save its fast tokenizer there with `save_pretrained`.")
    sentence_configs = (read_optional_json(directory / name) for name in _SENTENCE_CONFIG_FILES)
    sentence_config: dict[str, Any] = next(filter(None, sentence_configs), {})
    pipeline = Pipeline(architecture)
    pipeline_config = {}
    if _has_pipeline(directory):
        _check_sentence_config(sentence_config)
        pipeline = read_pipeline(directory, architecture)
        pipeline_config = read_optional_json(directory / PIPELINE_CONFIG_FILE)

    overrides = sentence_config.get("tokenizer_args") or sentence_config.get("processor_kwargs") or {}
    tokenizer_config = read_optional_json(directory / TOKENIZER_CONFIG_FILE) | overrides
    tokenizer = configure_tokenizer(
        (directory / TOKENIZER_FILE).read_text("utf-8"),
        tokenizer_config,
        lowercase=bool(sentence_config.get("do_lower_case")),
    )
    token_limit = (
        overrides.get("model_max_length")
        or sentence_config.get("max_seq_length")
        or tokenizer_config.get("model_max_length", tokenizer_config.get("max_len"))
        or architecture.max_sequence_length
    )
    prompt = _get_default_prompt(pipeline_config)
    prompt_length = _count_prompt_tokens(tokenizer, prompt) if prompt and not pipeline.include_prompt else 0
    architecture = dataclasses.replace(
        pipeline.architecture, truncate_dim=pipeline_config.get("truncate_dim"), prompt_length=prompt_length
    )
    max_tokens = int(min(token_limit, architecture.max_sequence_length))
    return TextCard(
        architecture, tokenizer, max_tokens, prompt=prompt, dense_directories=pipeline.dense_directories
    )


def _has_pipeline(directory: Path) -> bool:
    """Return whether `directory` has sentence-transformers modules to apply after the encoder."""
    config = read_optional_json(directory / PIPELINE_CONFIG_FILE)
    if config.get("model_type") == "CrossEncoder":  # its modules are its head, so only the encoder is loaded
        return False
    check_config_values(config, model_type="SentenceTransformer")
    return (directory / MODULES_FILE).is_file()


def _check_sentence_config(config: dict[str, Any]) -> None:
    """Raise `InputError` if sentence_bert_config.json changes how the encoder is loaded or called."""
    settings = {key: value for key, value in config.items() if value}
    check_config_values(
        settings,
        transformer_task="feature-extraction",
        module_output_name="token_embeddings",
        processing_kwargs={},
        tokenizer_name_or_path=None,
    )
    check_config_values(settings.get("modality_config", {}), message=None)  # a chat template
    text_output = settings.get("modality_config", {}).get("text", {})
    check_config_values(text_output, method="forward", method_output_name="last_hidden_state")
    for key in ("model_args", "model_kwargs", "config_args", "config_kwargs"):
        if unsupported_keys := settings.get(key, {}).keys() - _LOADING_ARGUMENTS:
            raise InputError(
                f"its {key} set {sorted(unsupported_keys)}. Move them to {CONFIG_FILE}, or remove them."
            )


def _get_default_prompt(config: dict[str, Any]) -> str:
    name = config.get("default_prompt_name")
    prompts = {"query": "", "document": ""} | (config.get("prompts") or {})  # these two always exist
    if name is not None and name not in prompts:
        raise InputError(f"it has default_prompt_name={name!r}, which is not among its prompts.")
    return prompts.get(name) or ""


def _count_prompt_tokens(tokenizer_json: str, prompt: str) -> int:
    """Count tokens as sentence-transformers does: with a leading special token, but no trailing one."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_str(tokenizer_json)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    is_special = tokenizer.encode(prompt).special_tokens_mask
    return len(is_special) - sum(is_special[-1:])
