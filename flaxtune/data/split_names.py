"""Inferring the train, validation or test split from the name of a directory, a file or a column."""

import re

from flaxtune.data.example import Example, parse_split_name

# Words that are ignored next to a split keyword, so that `training_set` is parsed like `training`.
GENERIC_WORDS = {
    *("set", "sets", "data", "dataset", "split", "dir", "folder", "files", "samples", "v"),
    *("image", "images", "img", "imgs", "photos", "pics", "pictures", "labels", "metadata", "annotations"),
}
# Words in the name of data that has no labels.
UNLABELED_WORDS = {"pred", "predict", "prediction", "predictions", "inference", "unlabeled", "unlabelled"}
_WORD_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])|[\W\d_]+")
_COMPOUND_WORD = re.compile(
    r"\b(train(?:ing)?|test(?:ing)?|val(?:id|idation)?)(set|data(?:set)?|images|labels)\b"
)


def tokenize_name(name: str) -> list[str]:
    """Return the words of `name` in lowercase, without its digits.

    >>> tokenize_name("TrainData_2017"), tokenize_name("testset")
    (['train', 'data'], ['test', 'set'])
    """
    spaced_name = _WORD_BOUNDARY.sub(" ", name).lower()
    return _COMPOUND_WORD.sub(r"\1 \2", spaced_name).split()


def find_split_keyword(name: str) -> str | None:
    """Return the split that the words of `name` refer to, or None unless there is exactly one.

    This alone does not identify a split: `seg_train` matches, but so does the class `bullet_train`.
    """
    splits = {split for word in tokenize_name(name) if (split := parse_split_name(word))}
    return splits.pop() if len(splits) == 1 else None


def get_qualifier_words(name: str) -> tuple[str, ...]:
    """Return the words of `name` that are neither split keywords nor generic.

    >>> get_qualifier_words("seg_train"), get_qualifier_words("Train Data")
    (('seg',), ())
    """
    words = tokenize_name(name)
    return tuple(word for word in words if not parse_split_name(word) and word not in GENERIC_WORDS)


def parse_unqualified_split(name: str) -> str | None:
    """Return the split if `name` has only a split keyword and generic words, as `training_set` does."""
    if split := parse_split_name(name):
        return split
    return None if get_qualifier_words(name) else find_split_keyword(name)


def assign_splits_from_paths(examples: list[Example]) -> list[Example]:
    """Assign each example the split that a directory in its path is named for.

    `examples` is returned unchanged unless none has a split yet, every path names exactly one split, and
    the paths name both `train` and another split.
    """
    splits: dict[tuple[str, str], str] = {}  # by directory and label
    for example in examples:
        directory = example.name.rpartition("/")[0]
        if (directory, example.label) in splits:
            continue
        components = directory.split("/")
        if example.label in components:  # a class may be named "train"
            components.remove(example.label)
        path_splits = {split for component in components if (split := parse_unqualified_split(component))}
        if example.split or len(path_splits) != 1:
            return examples
        splits[directory, example.label] = path_splits.pop()
    distinct_splits = set(splits.values())
    if "train" not in distinct_splits or len(distinct_splits) == 1:
        return examples
    return [
        example._replace(split=splits[example.name.rpartition("/")[0], example.label]) for example in examples
    ]
