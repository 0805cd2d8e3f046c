"""Validating splits: excluding leaked examples, writing notes for the user, and rejecting unusable splits."""

from collections.abc import Container, Sequence

from flaxtune.data.example import format_names
from flaxtune.data.settings import Splitting
from flaxtune.data.splitting.assign import SplitRecord, find_label_conflicts, find_leaks, group_shared_keys
from flaxtune.errors import InputError


def find_excluded_examples(
    names: Sequence[str], records: Sequence[SplitRecord], splits: Sequence[str]
) -> tuple[dict[int, str], list[str]]:
    """Find the validation and test examples that are leaked, repeated or inconsistently labeled.

    Returns:
        The exclusion reason of each such example by index, and notes that name them.
    """
    duplicate_leaks = find_leaks((record.duplicate_id for record in records), splits)
    variant_leaks = find_leaks((record.variant_id for record in records), splits)
    group_leaks = find_leaks((record.group for record in records), splits)
    label_conflicts = find_label_conflicts(records)
    repeats = _find_repeats_within_splits(names, records, splits)

    reasons = {index: f"same group as {names[other]}" for index, other in group_leaks.items()}
    reasons |= {index: f"near-duplicate of {names[other]}" for index, other in variant_leaks.items()}
    reasons |= {index: f"duplicate of {names[other]}" for index, other in (repeats | duplicate_leaks).items()}
    for indices in label_conflicts:
        reasons |= {
            index: "duplicate with a conflicting label" for index in indices if splits[index] != "train"
        }

    def format_pairs(pairs: dict[int, int], skipped: Container[int] = ()) -> list[str]:
        return [f"{names[index]} = {names[other]}" for index, other in pairs.items() if index not in skipped]

    details_by_problem = {
        "Duplicates within a split, which are scored once": format_pairs(repeats, duplicate_leaks),
        "Duplicates in different splits; the one in the later split is not scored": format_pairs(
            duplicate_leaks
        ),
        "Mirrored, rotated or repunctuated variants in different splits; the later one is not scored": (
            format_pairs(variant_leaks, duplicate_leaks)
        ),
        "Groups in more than one split; their examples in the later split are not scored": list(
            {str(records[index].group) for index in group_leaks}
        ),
        "Identical examples with different labels, which are not scored": [
            " = ".join(f"{names[index]} ({records[index].label})" for index in indices)
            for indices in label_conflicts
        ],
    }
    notes = [
        f"{problem}: {format_names(sorted(details))}."
        for problem, details in details_by_problem.items()
        if details
    ]
    return reasons, notes


def _find_repeats_within_splits(
    names: Sequence[str], records: Sequence[SplitRecord], splits: Sequence[str]
) -> dict[int, int]:
    """Map each redundant duplicate in the val or test split to the one that is scored, by index."""
    held_out_indices = [index for index, split in enumerate(splits) if split != "train"]
    held_out_indices.sort(key=lambda index: (records[index].content_hash, names[index]))
    first_indices: dict[object, int] = {}
    repeats = {}
    for index in held_out_indices:
        record = records[index]
        key = (record.duplicate_id, record.target or record.label, splits[index])
        first_index = first_indices.setdefault(key, index)
        if first_index != index:
            repeats[index] = first_index
    return repeats


def list_class_notes(classes: Sequence[str], labels_by_split: dict[str, set[str]]) -> list[str]:
    """Return notes on the classes that a split lacks, and on class names that may denote the same class."""
    notes = []
    for split, labels in labels_by_split.items():
        if labels and (missing_classes := [name for name in classes if name not in labels]):
            notes.append(
                f"{split} has no examples of {len(missing_classes)} of the {len(classes)} classes: "
                f"{format_names(missing_classes, 30)}."
            )
    collisions = group_shared_keys(" ".join(name.casefold().split()) for name in classes)
    if similar_names := [classes[index] for indices in collisions for index in indices]:
        notes.append(
            f"These are separate classes, though only case or spaces differ: {format_names(similar_names)}."
        )
    return notes


def describe_fold(splitting: Splitting) -> list[str]:
    """Return a note that names the validation fold, if there are folds."""
    if not splitting.folds:
        return []
    return [
        f"This run validates on fold {splitting.fold} of {splitting.folds} only. Set split.fold "
        f"(0 to {splitting.folds - 1}) to select another; `flaxtune compare` runs every fold."
    ]


def check_splits(
    description: str,
    records: Sequence[SplitRecord],
    splits: Sequence[str],
    splitting: Splitting,
    labels_by_split: dict[str, set[str]],
    notes: Sequence[str],
) -> None:
    """Raise an InputError if the train or val split is empty, or if groups leave too little training data.

    Args:
        description: the name of the source, for the message.
        records: the examples.
        splits: the split of each example.
        splitting: the split settings.
        labels_by_split: the labels of the examples in each split that are not excluded.
        notes: notes on the excluded examples, which the message for an empty split includes.
    """
    group_count = len({record.group for record in records} - {None})
    has_pinned_splits = any(record.pinned_split for record in records)
    group_advice = "If the group column means something else, set reading.group_column to null."
    if empty_splits := [split for split in ("train", "val") if not labels_by_split[split]]:
        sentences = [
            f"No example of {description} is left for the {empty_splits[0]} split.",
            "Add examples or groups: each class needs at least two distinct ones.",
        ]
        if has_pinned_splits:
            sentences.append("Examples that a parent run used keep their splits.")
        if group_count:
            sentences.append(group_advice)
        raise InputError("\n".join([" ".join(sentences), *notes]))

    train_count = splits.count("train")
    val_count = splits.count("val")
    val_fraction = 1 / splitting.folds if splitting.folds else splitting.val / (1 - splitting.test)
    is_automatic_split = not has_pinned_splits and (
        splitting.folds or all(record.source_split != "val" for record in records)
    )
    if (
        group_count
        and is_automatic_split
        and train_count < 0.5 * (1 - val_fraction) * (train_count + val_count)
    ):
        raise InputError(
            f"The {group_count} groups of {description} leave only {train_count} examples for training and "
            f"{val_count} for validation, because a group cannot span splits. {group_advice}"
        )
