"""Tokenization in bounded memory, and a tokenizer that includes flaxtune's preprocessing of a raw text."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from flaxtune.errors import InputError

MAX_CHARACTERS = 2**20  # in one call of the tokenizer, which needs about 200 bytes for each
_CHARACTERS_PER_TOKEN = 8  # about twice the average in English
_LOOKAHEAD_CHARACTERS = 1024  # characters after a token beyond which the text no longer affects it
_WHITESPACE = r"[\s\x1c-\x1f]"  # what `str.strip` removes
_MARKER = "\N{SYMBOL FOR UNIT SEPARATOR}"  # printable and caseless, so normalizers keep it


class TokenizedText(NamedTuple):
    """The token IDs of one text, and whether tokenization lost information."""

    ids: np.ndarray
    is_truncated: bool
    is_mostly_unknown: bool  # unknown tokens cover more than half of the tokenized characters


def load_tokenizer(tokenizer_json: str, max_tokens: int) -> Any:
    """Return a tokenizer that truncates to `max_tokens` and does not pad."""
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_str(tokenizer_json)
    except Exception as error:  # the library has no exception class of its own
        raise InputError(f"The model's tokenizer.json cannot be read ({error}). Download it again.") from None
    tokenizer.no_padding()
    tokenizer.enable_truncation(max_tokens)
    return tokenizer


class TextEncoder:
    """Tokenizes `prompt + text`, reading no more of a long text than `max_tokens` needs."""

    def __init__(self, tokenizer_json: str, max_tokens: int, prompt: str) -> None:
        self._tokenizer = load_tokenizer(tokenizer_json, max_tokens)
        self._prompt = prompt
        self._prefix_length = min(_CHARACTERS_PER_TOKEN * max_tokens + _LOOKAHEAD_CHARACTERS, MAX_CHARACTERS)
        if not hasattr(self._tokenizer.model, "unk_token"):  # Unigram
            self._unknown_id = json.loads(tokenizer_json)["model"].get("unk_id")
        else:
            self._unknown_id = self._tokenizer.token_to_id(self._tokenizer.model.unk_token or "")
        if prompt and len(self._tokenizer.encode(prompt)) >= max_tokens:
            raise InputError(f"The model's prompt {prompt!r} fills max_tokens={max_tokens}. Increase it.")

    def encode(self, texts: Iterable[str]) -> Iterator[TokenizedText]:
        """Tokenize each of the stripped `texts`."""
        for batch in itertools.batched(texts, MAX_CHARACTERS // self._prefix_length):
            prefixes = [self._prompt + text[: self._prefix_length] for text in batch]
            yield from map(self._complete_encoding, batch, self._tokenizer.encode_batch(prefixes))

    def _complete_encoding(self, text: str, encoding: Any) -> TokenizedText:
        """Extend the prefix that `encoding` covers until the rest of `text` cannot change its tokens."""
        length = self._prefix_length
        while length < min(len(text), MAX_CHARACTERS) and not self._is_final(encoding, length):
            length = min(4 * length, MAX_CHARACTERS)
            encoding = self._tokenizer.encode(self._prompt + text[:length])
        is_truncated = length < len(text) or bool(encoding.overflowing)
        return TokenizedText(
            np.array(encoding.ids, np.int32), is_truncated, self._is_mostly_unknown(encoding)
        )

    def _is_final(self, encoding: Any, prefix_length: int) -> bool:
        """Return whether the text after `prefix_length` characters cannot change the tokens."""
        if not encoding.overflowing:
            return False
        return (
            max(end for _, end in encoding.offsets) + _LOOKAHEAD_CHARACTERS
            <= len(self._prompt) + prefix_length
        )

    def _is_mostly_unknown(self, encoding: Any) -> bool:
        """Return whether unknown tokens cover more than half of the characters.

        Counting tokens would not do, because one unknown token can replace a whole sentence without spaces.
        """
        if self._unknown_id not in encoding.ids:
            return False
        token_lengths = np.diff(np.maximum(encoding.offsets, len(self._prompt)))[:, 0]
        return 2 * token_lengths[np.equal(encoding.ids, self._unknown_id)].sum() > token_lengths.sum()


def add_preprocessing(tokenizer_json: str, prompt: str, *, prepend_prompt: bool) -> str:
    """Return a tokenizer.json that encodes a raw text as `tokenizer_json` encodes `prompt + text.strip()`.

    Without `prepend_prompt`, the caller prepends the prompt to the raw text, as sentence-transformers does.
    """
    tokenizer = json.loads(tokenizer_json)
    added_tokens = tokenizer.get("added_tokens", [])
    steps = [_build_replacement(rf"(?<!{_WHITESPACE}){_WHITESPACE}+\z", "")]
    if prompt.strip() and not prepend_prompt:
        steps.append(_build_replacement(rf"\A{re.escape(prompt.rstrip())}{_WHITESPACE}*", prompt))
    else:
        steps.append(_build_replacement(rf"\A{_WHITESPACE}+", ""))
        if prompt:
            steps.append({"type": "Prepend", "prepend": prompt})
            # The library also normalizes the added tokens themselves, which must not get the prompt.
            contents = [token["content"] for token in added_tokens]
            steps += [_build_replacement(rf"\A{re.escape(prompt + text)}\z", text) for text in contents]
    if normalizer := tokenizer.get("normalizer"):
        # The marker keeps "[SEP]" distinct from a literal "[sep]" after lowercasing.
        unnormalized_tokens = [token["content"] for token in added_tokens if not token["normalized"]]
        steps += [_build_replacement(re.escape(text), text + _MARKER) for text in unnormalized_tokens]
        steps.append(normalizer)
    # Otherwise a text is split at tokens such as "</s>" first, and each part is stripped and prompted.
    tokenizer["added_tokens"] = [token | {"normalized": True} for token in added_tokens]
    tokenizer["normalizer"] = {"type": "Sequence", "normalizers": steps}
    return json.dumps(tokenizer, ensure_ascii=False)


def _build_replacement(pattern: str, content: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}
