"""Generated texts for the tiny text models."""

import numpy as np

from tests.helpers.tiny_models import WORDS


def make_sentences(count, seed=0):
    """Return `count` texts and their labels, which are color names.

    Each text starts with its label. The texts have three lengths, of which the longest exceeds `max_tokens`.
    """
    rng = np.random.default_rng(seed)
    labels = [WORDS[index % 3] for index in range(count)]
    texts = [" ".join([label] * 3 + [*rng.choice(WORDS[3:], rng.choice([4, 8, 20]))]) for label in labels]
    return texts, labels
