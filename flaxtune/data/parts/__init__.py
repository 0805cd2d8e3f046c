"""`parts`: a synthetic dataset of 50 classes of screws, bolts and washers, rendered from a seed."""

import os
import re
from functools import partial

import numpy as np

from flaxtune.data.example import Example, Source
from flaxtune.data.parts.rendering import render_part
from flaxtune.data.parts.shapes import Fastener, Head, Washer
from flaxtune.errors import InputError

DEFAULT_IMAGES_PER_CLASS = 40
MAX_IMAGES_PER_CLASS = 10_000
_SPLIT_CYCLE = ("train", "val", "test", "train", "train", "train", "train")

_SCREW_HEADS = {
    "pan": Head(radius=2.1, height=0.9, dome_height=0.45),
    "round": Head(radius=1.95, height=0.15, dome_height=1.7),
    "truss": Head(radius=2.7, height=0.15, dome_height=0.9),
    "countersunk": Head(radius=2.2, height=2.0, is_conical=True),
}
_BOLT_HEADS = {  # with their drives
    "hex": (Head(radius=1.9, height=1.4, side_count=6), None),
    "flange": (Head(radius=1.65, height=1.4, side_count=6, flange_radius=2.4), None),
    "square": (Head(radius=2.1, height=1.3, side_count=4), None),
    "carriage": (Head(radius=2.3, height=0.15, dome_height=1.1), None),
    "socket": (Head(radius=1.65, height=2.1), "socket"),
    "button": (Head(radius=1.9, height=0.25, dome_height=1.0), "socket"),
}
_BOLT_SHANKS = {"short": (5.5, 0.0), "long": (10.5, 0.0), "shouldered": (10.5, 0.5)}

# The geometry of each class, by class name.
KINDS: dict[str, Fastener | Washer] = {
    **{
        f"screw-{name}-{drive}-{thread}": Fastener(head, drive, length=9.0, is_wood_screw=thread == "wood")
        for name, head in _SCREW_HEADS.items()
        for drive in ("slotted", "phillips", "torx")
        for thread in ("machine", "wood")
    },
    **{
        f"bolt-{name}-{shank}": Fastener(head, drive, length, unthreaded_fraction=unthreaded_fraction)
        for name, (head, drive) in _BOLT_HEADS.items()
        for shank, (length, unthreaded_fraction) in _BOLT_SHANKS.items()
    },
    "washer-flat": Washer(hole_radius=0.46),
    "washer-fender": Washer(hole_radius=0.24),
    "washer-narrow": Washer(hole_radius=0.64),
    "washer-split": Washer(hole_radius=0.6, is_split=True),
    "washer-cup": Washer(hole_radius=0.42, is_cupped=True),
    "washer-square": Washer(hole_radius=0.32, is_square=True),
    "washer-inner-tooth": Washer(hole_radius=0.48, teeth="inner"),
    "washer-outer-tooth": Washer(hole_radius=0.5, teeth="outer"),
}


def open_parts(name: str) -> Source:
    """Return the source named `parts`, `parts:IMAGES_PER_CLASS` or `parts:IMAGES_PER_CLASS:SEED`.

    For the same seed, a larger dataset is a superset of a smaller one.
    """
    if name == "parts" and os.path.exists(name):
        raise InputError(
            "'parts' names both the built-in synthetic data set and a path in the working directory. "
            f"Pass './parts' for your data, or 'parts:{DEFAULT_IMAGES_PER_CLASS}' for the built-in data set."
        )
    match = re.fullmatch(r"parts(?::(\d{1,9})(?::(\d{1,18}))?)?", name)
    images_per_class = int(match[1] or DEFAULT_IMAGES_PER_CLASS) if match else 0
    if not match or not 3 <= images_per_class <= MAX_IMAGES_PER_CLASS:
        raise InputError(
            f"{name!r} is not parts, parts:N or parts:N:SEED, "
            f"with 3 to {MAX_IMAGES_PER_CLASS:,} images per class."
        )
    seed = int(match[2] or 0)
    examples = [
        Example(
            name=f"{kind}/{index:04}",
            label=kind,
            read_content=partial(draw_part, kind, index, seed),
            split=_SPLIT_CYCLE[index % len(_SPLIT_CYCLE)],
        )
        for kind in KINDS
        for index in range(images_per_class)
    ]
    description = f"parts (synthetic: {len(KINDS)} classes, {images_per_class} images each, seed {seed})"
    return Source(description, examples)


def draw_part(kind: str, number: int, seed: int = 0) -> np.ndarray:
    """Render one image of the `parts` dataset. The result depends only on the arguments.

    Args:
        kind: the class name, such as "bolt-hex-long".
        number: the index of the image within its class.
        seed: the seed of the dataset.

    Returns:
        A uint8 array of shape [128, 128, 3].
    """
    return render_part(KINDS[kind], np.random.default_rng([seed, number, *kind.encode()]))
