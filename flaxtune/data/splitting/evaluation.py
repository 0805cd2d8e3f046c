"""Building the dataset on which a trained model is evaluated."""

from collections.abc import Callable, Sequence

from flaxtune.data.example import SPLITS, Example, Source
from flaxtune.data.scan import ScannedExamples
from flaxtune.data.splitting.history import look_up_splits, read_split_history
from flaxtune.data.splitting.split import (
    Dataset,
    DatasetRow,
    SplitsFiles,
    compute_text_keys,
    create_split_records,
)
from flaxtune.data.splitting.validation import find_excluded_examples, list_class_notes
from flaxtune.errors import InputError


def get_evaluation_split(source: Source) -> str | None:
    """Return "test" if `source` has that split, or else "val" if it has that, or else None for all data."""
    source_splits = {example.split for example in source.examples}
    return next((split for split in ("test", "val") if split in source_splits), None)


def create_evaluation_dataset(
    source: Source,
    scan_examples: Callable[[Sequence[Example], int], ScannedExamples],
    run_splits_files: SplitsFiles = (),
) -> Dataset:
    """Return a dataset whose `splits["test"]` is the evaluation split of `source`, without leaked examples.

    Args:
        source: the labeled data.
        scan_examples: takes examples and the number of leading ones that will be read again, and scans them.
        run_splits_files: the splits.csv files of the runs whose training and validation examples to exclude.

    Raises:
        InputError: if no example remains.
    """
    evaluation_split = get_evaluation_split(source)
    examples = [example for example in source.examples if evaluation_split in (None, example.split)]
    other_examples = [example for example in source.examples if evaluation_split not in (None, example.split)]
    example_count = len(examples)
    # The other splits are scanned too, so that the same examples are excluded as in training.
    all_examples = examples + other_examples
    scan = scan_examples(all_examples, example_count)
    splits = [example.split if evaluation_split and example.split else "test" for example in all_examples]
    text_keys = compute_text_keys(source, all_examples)
    records = create_split_records(all_examples, scan, text_keys)
    reasons, notes = find_excluded_examples([example.name for example in all_examples], records, splits)
    if evaluation_split:
        notes.insert(0, f"Only the {evaluation_split} split of {source.description} is scored.")

    history = read_split_history(run_splits_files)
    groups = [example.group for example in all_examples]
    run_splits = look_up_splits(history, scan.content_hashes, groups, scan.fingerprints, text_keys)
    noun = "texts" if source.text_column else "images"
    for split, purpose in (("train", "training"), ("val", "validation")):
        if indices := [index for index in range(example_count) if run_splits[index] == split]:
            reasons |= dict.fromkeys(indices, f"used for {purpose}")
            notes.append(
                f"{len(indices)} of these {example_count} {noun} are {purpose} {noun} of this run or of a "
                "parent run, or their near-duplicates, or in their groups. They are not scored, unless you "
                "set include_training=true."
            )

    rows = [
        DatasetRow(example, scan.content_hashes[index], "test", reasons.get(index, ""), index)
        for index, example in enumerate(examples)
    ]
    labels = {row.example.label for row in rows if not row.exclusion_reason}
    if not labels:
        message = f"No example of {source.description} can be scored."
        if any(run_splits[:example_count]) and SPLITS.index("test") not in history.splits:
            message += " The run has no test split. Evaluate on new data, or read `val` in its summary.json."
        raise InputError("\n".join([message, *notes]))
    notes += list_class_notes(source.model_classes, {"The data": labels})
    return Dataset(source.model_classes, [*source.notes, *notes], source, rows, scan)
