"""The settings that transformers and sentence-transformers apply on top of a tokenizer.json."""

import json
from typing import Any

from flaxtune.errors import InputError
from flaxtune.models.families.base import check_config_values

# These classes use tokenizer.json unchanged. A model-specific class rebuilds it from tokenizer_config.json.
_GENERIC_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")
# Key of tokenizer_config.json -> field of a BertNormalizer.
_BERT_NORMALIZER_FIELDS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


def configure_tokenizer(tokenizer_json: str, config: dict[str, Any], *, lowercase: bool) -> str:
    """Return `tokenizer_json` with `config`, the content of tokenizer_config.json, applied.

    `lowercase` is the `do_lower_case` of sentence-transformers, which precedes any other normalization.
    """
    tokenizer = json.loads(tokenizer_json)
    direction = (tokenizer.get("truncation") or {}).get("direction", "right").lower()
    check_config_values(
        {"truncation_side": direction} | config, truncation_side="right", split_special_tokens=False
    )
    _check_added_tokens(tokenizer, config)
    original_components = {key: tokenizer.get(key) for key in ("normalizer", "pre_tokenizer")}
    components = original_components
    if config.get("tokenizer_class") not in _GENERIC_CLASSES:
        components = {key: _configure_component(value, config) for key, value in original_components.items()}
    if lowercase:
        normalizers = [{"type": "Lowercase"}, *filter(None, [components["normalizer"]])]
        components = components | {"normalizer": {"type": "Sequence", "normalizers": normalizers}}
    if components == original_components:
        return tokenizer_json
    return json.dumps(tokenizer | components, ensure_ascii=False)


def _configure_component(component: Any, config: dict[str, Any]) -> Any:
    """Return a normalizer or pre-tokenizer of tokenizer.json with the settings of `config` applied."""
    match component:
        case {"type": "Sequence"}:
            key = "normalizers" if "normalizers" in component else "pretokenizers"
            return component | {key: [_configure_component(child, config) for child in component[key]]}
        case {"type": "BertNormalizer"}:
            fields = _BERT_NORMALIZER_FIELDS.items()
            return component | {field: config[key] for key, field in fields if key in config}
        case {"type": "ByteLevel"} if config.get("add_prefix_space") is not None:
            return component | {"add_prefix_space": config["add_prefix_space"]}
        case {"type": "Metaspace"} if config.get("add_prefix_space") is False:
            return component | {"add_prefix_space": False, "prepend_scheme": "never"}
    return component


def _check_added_tokens(tokenizer: dict[str, Any], config: dict[str, Any]) -> None:
    """Raise `InputError` if `config` declares tokens that `tokenizer` does not have."""
    declared_tokens = {token["content"] for token in (config.get("added_tokens_decoder") or {}).values()}
    declared_tokens -= {token["content"] for token in tokenizer.get("added_tokens", ())}
    if declared_tokens and (missing_tokens := declared_tokens - dict(tokenizer["model"]["vocab"]).keys()):
        raise InputError(
            f"its added_tokens_decoder has {sorted(missing_tokens)}, which tokenizer.json lacks. "
            "Save the tokenizer again with `save_pretrained`."
        )
