"""Reading each row's split from a column of split names, or from boolean columns such as `is_valid`."""

from collections import Counter

from flaxtune.data.example import format_names, parse_split_name
from flaxtune.data.split_names import (
    GENERIC_WORDS,
    find_split_keyword,
    parse_unqualified_split,
    tokenize_name,
)
from flaxtune.data.tables.reader import RawTable
from flaxtune.errors import InputError

TRUE_WORDS = {"1", "1.0", "true", "t", "yes", "y", "x"}
FALSE_WORDS = {"0", "0.0", "false", "f", "no", "n"}
_FLAG_VALUES = TRUE_WORDS | FALSE_WORDS | {""}
_SPLIT_COLUMN_WORDS = {"split", "splits", "set", "subset", "dataset", "partition", "usage", "fold", "phase"}
_GENERIC_FLAG_WORDS = GENERIC_WORDS | {"is", "in", "for", "use", "used", "flag"}
_HELD_OUT_WORDS = {"holdout", "heldout", "held", "eval", "evaluation"}
_SAMPLE_ROW_COUNT = 500  # sampling avoids converting every row of an unrelated column
_MAX_DISTINCT_VALUE_COUNT = 30  # a column with more distinct values is not a split column
_SPLIT_COLUMN_HINT = (
    "Specify the split column with --set reading.split_column=NAME, or set it to null to use none."
)


def read_splits(
    table: RawTable, column_name: str | None, excluded_columns: set[int | None]
) -> list[str] | None:
    """Return the split of each row, or None if `table` has no split column.

    Args:
        table: the table to read.
        column_name: the value of `reading.split_column`. If it is the default, "split", and that column is
            absent or empty, the split column is detected from the names and values of the other columns.
        excluded_columns: the indices of the columns that detection skips.
    """
    if not column_name:
        return None
    column_index = table.find_column(column_name)
    if column_index is not None and any(table.get_stripped_texts(column_index)):
        if parse_flag_column_name(column_name) and _count_values(table, column_index).keys() <= _FLAG_VALUES:
            return _read_split_flags(table, [column_index])
        return _read_split_names(table, column_index)
    return _detect_splits(table, excluded_columns) if column_name == "split" else None


def parse_flag_column_name(column_name: str) -> str | None:
    """Return the split that a boolean column marks, such as "val" for `is_valid`, or else None."""
    words = [word for word in tokenize_name(column_name) if word not in _GENERIC_FLAG_WORDS]
    return parse_split_name(words[0]) if len(words) == 1 else None


def _detect_splits(table: RawTable, excluded_columns: set[int | None]) -> list[str] | None:
    """Return the splits from every column that appears to hold them. Such columns must agree."""
    candidates = [
        index
        for index, column in enumerate(table.columns)
        if column.is_scalar and index not in excluded_columns
    ]
    splits_by_column = {
        table.header[index]: _read_split_names(table, index)
        for index in candidates
        if _is_split_name_column(table, index)
    }
    if flag_columns := [index for index in candidates if _is_split_flag_column(table, index)]:
        splits_by_column[table.header[flag_columns[0]]] = _read_split_flags(table, flag_columns)
    if len(set(map(tuple, splits_by_column.values()))) > 1:
        raise InputError(
            f"In {table.file}, the columns {format_names(splits_by_column)} specify different splits. "
            f"{_SPLIT_COLUMN_HINT}"
        )
    return next(iter(splits_by_column.values()), None)


def _count_values(table: RawTable, column_index: int) -> Counter[str]:
    """Count the values of a column, ignoring case."""
    return Counter(map(str.lower, table.get_stripped_texts(column_index)))


def _is_split_name_column(table: RawTable, column_index: int) -> bool:
    """Return whether a column's name and values indicate that it holds split names."""
    name_words = set(tokenize_name(table.header[column_index]))
    has_typical_name = bool(name_words & _SPLIT_COLUMN_WORDS)
    sample = table.sample_texts(column_index, _SAMPLE_ROW_COUNT)
    if len(sample) > _MAX_DISTINCT_VALUE_COUNT:
        return False
    if not has_typical_name and not any(map(find_split_keyword, sample)):
        return False
    counts = Counter(table.get_stripped_texts(column_index))
    if "partition" in name_words and len(counts) > 1 and counts.keys() <= {"0", "1", "2"}:
        return True
    splits = {split for value in counts if (split := parse_unqualified_split(value))}
    if has_typical_name and splits:
        return True
    # In any other column, "train" may be a vehicle and "valid" a status, so more evidence is required.
    keywords = {value: split for value in counts if (split := find_split_keyword(value))}
    keywords |= {value: "held out" for value in counts if _HELD_OUT_WORDS & set(tokenize_name(value))}
    has_train_and_other_split = "train" in splits and len(set(keywords.values())) > 1
    keyword_row_count = sum(counts[value] for value in keywords)
    return has_train_and_other_split and 2 * keyword_row_count > table.row_count


def _read_split_names(table: RawTable, column_index: int) -> list[str]:
    texts = table.get_stripped_texts(column_index)
    splits = {}
    for text in dict.fromkeys(texts):
        if not (split := parse_unqualified_split(text)):
            location = table.format_location([texts.index(text)])
            raise InputError(
                f"{location}: the split is {text!r}; it must be train, val or test. "
                f"If the column {table.header[column_index]!r} does not hold splits, "
                "add --set reading.split_column=null"
            )
        splits[text] = split
    return [splits[text] for text in texts]


def _is_split_flag_column(table: RawTable, column_index: int) -> bool:
    """Return whether a column marks the rows of one split. Raises an InputError if that is ambiguous."""
    column_name = table.header[column_index]
    split = parse_flag_column_name(column_name)
    if not split or any(map(str.isdigit, column_name)):
        return False
    counts = _count_values(table, column_index)
    name_words = tokenize_name(column_name)
    is_single_word = len(name_words) == 1
    if is_single_word and not counts.keys() <= _FLAG_VALUES:  # `val` may be short for "value"
        return False
    true_count = sum(counts[value] for value in TRUE_WORDS)
    if true_count in (0, table.row_count):
        return False
    if split == "train":  # a minority of rows suggests a class named "train"
        is_ambiguous = is_single_word and 2 * true_count < table.row_count
    else:  # a majority of rows suggests a status, such as "the record is valid"
        is_ambiguous = (is_single_word or "valid" in name_words) and 2 * true_count > table.row_count
    if is_ambiguous:
        raise InputError(
            f"In {table.file}, {column_name!r} is true in {true_count} of {table.row_count} rows, so it may "
            f"mark the {split} split or be unrelated to splits. {_SPLIT_COLUMN_HINT}"
        )
    return True


def _read_split_flags(table: RawTable, column_indices: list[int]) -> list[str]:
    """Return each row's split from boolean columns.

    A row with no true flag is in `train` if that split has no column, and in `test` if only `train` has one.
    """
    column_names = [table.header[index] for index in column_indices]
    column_splits = [parse_flag_column_name(name) or "" for name in column_names]
    flag_columns = [_read_booleans(table, index) for index in column_indices]
    default_splits = {"test"} if set(column_splits) == {"train"} else {"train"} - set(column_splits)
    splits = []
    for row, flags in enumerate(zip(*flag_columns, strict=True)):
        row_splits = {
            split for split, flag in zip(column_splits, flags, strict=True) if flag
        } or default_splits
        if len(row_splits) != 1:
            raise InputError(
                f"{table.format_location([row])}: {'more than one' if row_splits else 'none'} of "
                f"{format_names(column_names)} is true. Put each row in one split."
            )
        splits.append(min(row_splits))
    return splits


def _read_booleans(table: RawTable, column_index: int) -> list[bool]:
    texts = [text.lower() for text in table.get_stripped_texts(column_index)]
    # An empty cell means false only in a column that has no explicit false value.
    valid_texts = TRUE_WORDS | (FALSE_WORDS if FALSE_WORDS & set(texts) else {""})
    if invalid_rows := [row for row, text in enumerate(texts) if text not in valid_texts]:
        raise InputError(
            f"{table.format_location(invalid_rows)}: {table.header[column_index]!r} is "
            f"{texts[invalid_rows[0]]!r}; it must be true or false. {_SPLIT_COLUMN_HINT}"
        )
    return [text in TRUE_WORDS for text in texts]
