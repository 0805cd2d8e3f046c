"""The scan of a dataset: one pass that decodes, validates and hashes every example, of any input type."""

import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from flaxtune.errors import InputError

ProgressCallback = Callable[[int, int], object]  # takes the completed count and the total count

DATA_CHANGED_MESSAGE = "The data changed during the run. Restore the original data, or start a new run."
REPAIR_ADVICE = "Repair or remove each of them."


class ScannedExamples(Protocol):
    """The result of a scan, in the order of the scanned examples."""

    @property
    def content_hashes(self) -> list[str]:
        """The hash of each example's content, which does not depend on any setting."""

    @property
    def fingerprints(self) -> np.ndarray | None:
        """The perceptual fingerprints that identify near-duplicate images, or None for other inputs."""

    def get_batch(self, indices: np.ndarray) -> Any:
        """Return the decoded examples at `indices`, as a batch."""


class Hosts(NamedTuple):
    """The hosts that scan a dataset together.

    Attributes:
        process_index: the index of this host.
        process_count: the number of hosts.
        gather: an all-gather, which maps this host's JSON-serializable value to the list of every host's.
    """

    process_index: int = 0
    process_count: int = 1
    gather: Callable[[Any], list[Any]] = lambda value: [value]


SINGLE_HOST = Hosts()


def hash_bytes(content: bytes | np.ndarray) -> str:
    """Return the first 32 hexadecimal digits of a SHA-256 hash. An array's includes its dtype and shape."""
    if not isinstance(content, bytes):
        content = f"{content.dtype.str}{content.shape}".encode() + content.tobytes()
    return hashlib.sha256(content).hexdigest()[:32]


def collect_error(function: Callable[[Any], Any], argument: Any, name: str, errors: list[str]) -> Any:
    """Return `function(argument)`. If it raises, append a line about `name` to `errors` and return None."""
    try:
        return function(argument)
    except Exception as error:  # decoders raise almost any exception type for a corrupt file
        errors.append(f"  {name}: {getattr(error, 'strerror', None) or str(error) or type(error).__name__}")
        return None


def raise_collected_errors(errors: list[str], advice: str = REPAIR_ADVICE, noun: str = "image") -> None:
    """Raise one InputError that lists `errors` and ends with `advice`, unless there are none.

    `noun` is the singular word for the items that failed.
    """
    if errors:
        subject = f"{len(errors)} {noun}{'s' * (len(errors) > 1)}"
        raise InputError("\n".join([f"{subject} cannot be read:", *sorted(errors), advice]))
