"""Parsing class labels from table cells, and validating them for classification."""

import dataclasses
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from flaxtune.data.example import Example, Source, format_names
from flaxtune.data.tables.cell_lists import is_list_cell, parse_list
from flaxtune.data.tables.cells import Cell, format_cell
from flaxtune.errors import InputError, format_close_matches

# With fewer distinct labels than this, most may be unique by chance, so cardinality is not checked.
_MIN_CHECKED_LABEL_COUNT = 15
# With this many three-letter labels, "nan" is taken as an ISO 639-3 language code.
_MIN_LANGUAGE_COUNT = 20
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_LABEL_SEPARATOR = re.compile(r"[\s,;|+/&]+")
_INTEGRAL_FLOAT = re.compile(r"(-?(?:0|[1-9][0-9]*))\.0+")
_INTEGER = re.compile(r"-?(?:0|[1-9][0-9]*)")
_NEGATIVE_SENTINEL = re.compile(r"-(?:1|100|9{2,})")
# How pandas, spreadsheets and databases write null.
_NULL_LABELS = {"nan", "NaN", "<NA>", "#N/A", "NULL", "\\N"}
# These mean null among integer labels, but may be classes among other labels.
_NULL_AMONG_INTEGERS = {"NA", "N/A", "n/a", "?"}


def parse_class_labels(cells: Sequence[Cell]) -> list[str]:
    """Return the class name in each cell of a column, or "" where the cell is not a single label.

    >>> parse_class_labels([1, 1.0, " 1.0", "007", ["7"], None])
    ['1', '1', '1', '007', '7', '']
    """
    # Only strings are deduplicated: lists are unhashable, and True equals 1.
    parsed_texts = {text: _parse_label(text) for text in {cell for cell in cells if isinstance(cell, str)}}
    labels = [parsed_texts[cell] if isinstance(cell, str) else _parse_label(cell) for cell in cells]
    spellings = unify_spellings(set(labels))
    return [spellings[label] for label in labels]


def _parse_label(cell: Cell) -> str:
    if isinstance(cell, str):
        cell = cell.strip()
    elements = parse_list(cell) if is_list_cell(cell) else None
    if elements is not None:
        return format_cell(elements[0]).strip() if len(elements) == 1 else ""
    return "" if isinstance(cell, list | dict) else format_cell(cell)


def normalize_label_spellings(source: Source, known_labels: Collection[str]) -> Source:
    """Return `source` with one spelling of each label across splits, preferring that in `known_labels`."""
    spellings = unify_spellings({example.label for example in source.examples}, known_labels)
    if all(label == spelling for label, spelling in spellings.items()):
        return source
    examples = [example._replace(label=spellings[example.label]) for example in source.examples]
    class_order = tuple(spellings.get(name, name) for name in source.class_order)
    return dataclasses.replace(source, examples=examples, class_order=class_order)


def unify_spellings(labels: Collection[str], known_labels: Collection[str] = ()) -> dict[str, str]:
    """Map each of the distinct `labels` to a spelling that all its variants share.

    The spelling in `known_labels`, such as a trained model's classes, takes precedence. Otherwise a label
    with several variants gets its canonical form, and any other label is unchanged.

    >>> unify_spellings(["1", "1.0", "2.0"]), unify_spellings(["1"], known_labels=["1.0"])
    ({'1': '1', '1.0': '1', '2.0': '2.0'}, {'1': '1.0'})
    """
    canonical_forms = {label: _canonicalize_label(label) for label in labels}
    variant_counts = Counter(canonical_forms.values())
    known_spellings = {_canonicalize_label(label): label for label in known_labels}
    spellings = {}
    for label, canonical_form in canonical_forms.items():
        if label in known_labels:
            spellings[label] = label
        else:
            default = canonical_form if variant_counts[canonical_form] > 1 else label
            spellings[label] = known_spellings.get(canonical_form, default)
    return spellings


def _canonicalize_label(label: str) -> str:
    """Drop a zero fraction, and replace non-breaking spaces.

    pandas writes 1 as 1.0 in an integer column that had a missing value.
    """
    match = _INTEGRAL_FLOAT.fullmatch(label)
    return match[1] if match else label.replace("\xa0", " ")


def check_no_placeholder(locations: Mapping[str, str]) -> None:
    """Reject a label that represents a missing value. `locations` maps each label to its first row."""
    if placeholders := _find_placeholders(locations):
        label = placeholders[0]
        raise InputError(
            f"{locations[label]}: the label {label!r} is a placeholder for a missing label. Remove the "
            "examples that have it, or rename it if it is a real label."
        )


def _find_placeholders(labels: Collection[str]) -> list[str]:
    """Return the `labels` that represent missing values.

    -1 is a real class in {-1, 1}, in {-1, 0, 1}, and next to other negative labels.

    >>> [_find_placeholders(labels.split()) for labels in ("-1 0 1", "-1 0 1 2", "0 1 NA", "EU NA", "a nan")]
    [[], ['-1'], ['NA'], [], ['nan']]
    """
    are_language_codes = len(labels) >= _MIN_LANGUAGE_COUNT and all(len(label) == 3 for label in labels)
    placeholders = [] if are_language_codes else [label for label in labels if label in _NULL_LABELS]
    class_names = {_canonicalize_label(label) for label in labels if label not in _NULL_AMONG_INTEGERS}
    if len(class_names) > 1 and all(map(_INTEGER.fullmatch, class_names)):
        placeholders += [label for label in labels if label in _NULL_AMONG_INTEGERS]
    elif "?" in labels and all(len(name) > 1 for name in class_names):  # among characters, "?" is a class
        placeholders.append("?")
    negatives = [label for label in labels if label.startswith("-")]
    has_sentinel = len(negatives) == 1 and _NEGATIVE_SENTINEL.fullmatch(_canonicalize_label(negatives[0]))
    if has_sentinel and len(class_names) > 2 and class_names - {"-1", "0", "1", "+1"}:
        placeholders += negatives
    return placeholders


def check_trainable(source: Source) -> None:
    """Raise an InputError unless a classifier can be trained on `source`. No input is decoded."""
    check_labels_present(source.examples)
    if not source.classes:
        raise InputError(f"{source.description} has no training examples. Add a train split.")
    classes = source.model_classes or source.classes
    if len(classes) == 1:
        raise InputError(
            f"{source.description} has only one class to train on, {classes[0]!r}, and needs two. "
            "Pass the directory that has a subdirectory for each class, or a table of images and labels."
        )
    _check_label_cardinality(source)
    declared_classes = set(source.class_order)
    first_locations: dict[str, str] = {}
    for example, location in zip(source.examples, source.locations, strict=True):
        if example.label not in declared_classes:
            first_locations.setdefault(example.label, location)
    check_no_placeholder(first_locations)
    check_known_classes(source.examples, classes, "the training data")


def check_labels_present(examples: Sequence[Example]) -> None:
    """Raise an InputError for the first example whose target is not a single class label."""
    for example in examples:
        if not example.label:
            raise InputError(
                f"Example {example.name} has the target {example.raw_target!r:.80}, but a class name or an "
                "integer is expected. For one-hot labels, pass labels.argmax(-1); for several labels or "
                'continuous targets, pass task="multilabel" or task="regression".'
            )


def check_known_classes(examples: Sequence[Example], classes: Sequence[str], class_source: str) -> None:
    """Raise an InputError if an example's label is not in `classes`.

    `class_source` says in the message where the classes come from, such as "the model".
    """
    if unknown_labels := sorted({example.label for example in examples} - set(classes)):
        label = unknown_labels[0]
        example_name = next(example.name for example in examples if example.label == label)
        raise InputError(
            f"There are classes that {class_source} does not have: {format_names(unknown_labels)}. "
            f"{example_name} is labeled {label!r}; the nearest are {format_close_matches(label, classes)}. "
            "Correct or remove them."
        )


def _check_label_cardinality(source: Source) -> None:
    """Reject labels that are mostly unique, as regression targets, label sets and file names are."""
    counts = Counter(example.label for example in source.examples)
    if len(counts) < _MIN_CHECKED_LABEL_COUNT:
        return
    singletons = [label for label, count in counts.items() if count == 1]
    are_mostly_unique = 2 * len(singletons) > len(source.examples)
    # Rounded regression targets and small label sets do repeat, but still leave many singletons.
    has_many_singletons = 3 * len(singletons) > len(counts)
    are_numeric = all(map(_NUMBER.fullmatch, counts))
    has_fractions = are_numeric and not all(float(label.replace(",", ".")).is_integer() for label in counts)
    if (are_numeric and are_mostly_unique) or (has_fractions and has_many_singletons):
        hint = "They look like regression targets, not classes. Add --task regression"
    elif has_many_singletons and _are_delimited_label_sets(counts):
        hint = "They look like delimited lists of labels, not classes. Add --task multilabel"
    elif are_mostly_unique:
        hint = "Labels that are nearly all unique are not classes. Provide several examples of each class"
    else:
        return
    raise InputError(
        f"{source.description} has {len(counts)} distinct labels for {len(source.examples)} examples, and "
        f"{len(singletons)} occur only once, such as {format_names(singletons[:3])}. {hint}, "
        "or select another column with --set reading.label_column=NAME"
    )


def _are_delimited_label_sets(labels: Collection[str]) -> bool:
    """Return whether `labels` are lists of varying length over a small vocabulary, such as "a|c"."""
    token_lists = [_LABEL_SEPARATOR.split(label) for label in labels]
    vocabulary = {token for tokens in token_lists for token in tokens}
    return 2 * len(vocabulary) < len(labels) and len(set(map(len, token_lists))) > 1
