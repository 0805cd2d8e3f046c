"""Detecting which directories of a dataset are splits and which are classes.

A wrapper directory is an extra level with a single child, such as the one that extracting an archive creates.
"""

from pathlib import Path
from typing import NamedTuple

from flaxtune.data.example import format_names, parse_split_name
from flaxtune.data.listing import DirectoryTree
from flaxtune.data.split_names import (
    GENERIC_WORDS,
    UNLABELED_WORDS,
    find_split_keyword,
    get_qualifier_words,
    parse_unqualified_split,
    tokenize_name,
)
from flaxtune.data.tables.formats import is_metadata_file
from flaxtune.errors import InputError

_LAYOUT_HINT = "Name the splits train, val and test; or, if all are classes, list the images in a table."


class SplitDirectory(NamedTuple):
    """The directory of one split, or the root directory of a dataset that has no splits."""

    split: str | None
    tree: DirectoryTree
    class_directories: list[DirectoryTree]
    empty_directories: list[DirectoryTree]  # siblings of the class directories that contain no examples


def find_split_directories(tree: DirectoryTree, root: Path) -> list[SplitDirectory]:
    """Return the splits in `tree`, the listing of `root`. Raises an InputError if the layout is ambiguous."""
    dataset_tree = _skip_wrapper_directories(tree)
    dataset_path = root / dataset_tree.prefix
    split_by_name = _detect_splits(dataset_tree, dataset_path)
    if not split_by_name:
        _check_class_directories(dataset_tree, dataset_path)
        return [SplitDirectory(None, tree, dataset_tree.children, dataset_tree.empty_children)]
    split_trees = [child for child in dataset_tree.children if child.name in split_by_name]
    training_classes: set[str] = set()
    for split_tree in split_trees:
        if split_by_name[split_tree.name] == "train":
            training_classes |= _list_class_names(split_tree)
    split_directories = []
    for split_tree in split_trees:
        parent = _find_class_parent(split_tree, training_classes)
        split = split_by_name[split_tree.name]
        split_directories.append(SplitDirectory(split, split_tree, parent.children, parent.empty_children))
    return split_directories


def _skip_wrapper_directories(tree: DirectoryTree) -> DirectoryTree:
    """Descend through the wrapper directories of `tree`, to the parent of its splits or classes."""
    current = tree
    while len(current.children) == 1:
        child = current.children[0]
        repeats_parent = child.name == current.name and not parse_split_name(child.name)  # test_set/test_set
        is_split = parse_unqualified_split(child.name) and _has_labels(child) and not _contains_splits(child)
        if is_split and not repeats_parent:
            return current
        # A wrapper may contain a cover image, but this many images make it the only class.
        if child.example_files and len(child.example_files) >= len(child.children):
            return tree
        current = child
    return current


def _find_class_parent(split_tree: DirectoryTree, training_classes: set[str]) -> DirectoryTree:
    """Return the parent of a split's class directories, such as `train`, `train/train` or `train/images`."""
    if len(split_tree.children) != 1 or split_tree.children[0].name in training_classes:
        return split_tree
    child = split_tree.children[0]
    has_same_split = parse_unqualified_split(child.name) == find_split_keyword(split_tree.name)
    repeats_parent = child.name == split_tree.name or has_same_split
    has_generic_name = child.name.lower() in GENERIC_WORDS | UNLABELED_WORDS | {"unknown"}
    has_only_subdirectories = len(child.children) > 1 and not child.example_files
    contains_classes = has_only_subdirectories and (bool(training_classes) or _has_train_keyword(split_tree))
    if repeats_parent or has_generic_name or contains_classes:
        return _find_class_parent(child, training_classes)
    return split_tree


def _detect_splits(parent: DirectoryTree, path: Path) -> dict[str, str]:
    """Map the name of each split directory in `parent` to its split.

    The result is empty if the directories are classes, one of which may be named `train`.
    """
    split_by_name = _match_split_names([child.name for child in parent.children])
    other_names = [
        child.name
        for child in parent.children
        if child.name not in split_by_name and not UNLABELED_WORDS & set(tokenize_name(child.name))
    ]
    split_count = len(set(split_by_name.values()))
    has_labels = any(_has_labels(child) for child in parent.children if child.name in split_by_name)
    if not has_labels and (other_names or split_count < 2):
        return {}
    if other_names and split_count == 1:
        raise InputError(
            f"In {path}, {format_names(split_by_name)} looks like a split, but {format_names(other_names)} "
            f"next to it does not. {_LAYOUT_HINT}"
        )
    # An exact name such as `train` takes precedence over `train_images`.
    exactly_named_splits = {parse_split_name(name) for name in split_by_name}
    split_by_name = {
        name: split
        for name, split in split_by_name.items()
        if parse_split_name(name) or split not in exactly_named_splits
    }
    for split in sorted(set(split_by_name.values()) - exactly_named_splits):
        candidates = [name for name in split_by_name if split_by_name[name] == split]
        if len(candidates) > 1:
            raise InputError(
                f"In {path}, each of {format_names(candidates)} could be the {split} split. "
                f"Keep one directory for it, arranged as {split}/CLASS/photo.jpg."
            )
    return split_by_name


def _match_split_names(names: list[str]) -> dict[str, str]:
    """Map each of the sibling directory `names` that denotes a split to that split.

    An unqualified name, such as `train_images`, always matches. A qualified one, such as `seg_train`, matches
    only if a held-out sibling, such as `seg_test` or `seg_pred`, has the same qualifier.
    """
    keyword_splits = {name: split for name in names if (split := find_split_keyword(name))}
    qualifiers = {name: get_qualifier_words(name) for name in names}
    unqualified_splits = {name: split for name, split in keyword_splits.items() if not qualifiers[name]}
    if "train" in unqualified_splits.values():
        return unqualified_splits
    training_qualifiers = {qualifiers[name] for name, split in keyword_splits.items() if split == "train"}
    held_out_qualifiers = {qualifiers[name] for name, split in keyword_splits.items() if split != "train"}
    for name in names:
        if UNLABELED_WORDS & set(tokenize_name(name)):
            held_out_qualifiers.add(tuple(word for word in qualifiers[name] if word not in UNLABELED_WORDS))
    shared_qualifiers = training_qualifiers & held_out_qualifiers
    return unqualified_splits | {
        name: split for name, split in keyword_splits.items() if qualifiers[name] in shared_qualifiers
    }


def _check_class_directories(parent: DirectoryTree, path: Path) -> None:
    """Reject children of `parent` that would become classes, but may be splits or whole datasets."""
    with_keyword = [child for child in parent.children if find_split_keyword(child.name)]
    without_keyword = [child for child in parent.children if not find_split_keyword(child.name)]
    held_out_directories = [child for child in with_keyword if not _has_train_keyword(child)]
    others_are_flat = not any(child.children for child in without_keyword)
    has_held_out_split = any(parse_unqualified_split(child.name) for child in held_out_directories)
    for training_directory in filter(_has_train_keyword, with_keyword):
        class_names = _list_class_names(training_directory)
        shares_classes = any(
            len(class_names & _list_class_names(child)) > 1 for child in held_out_directories
        )
        is_next_to_split = len(class_names) > 1 and has_held_out_split
        if (shares_classes and others_are_flat) or (is_next_to_split and not without_keyword):
            ambiguous_names = format_names(child.name for child in with_keyword)
            raise InputError(f"In {path}, {ambiguous_names} could be splits or classes. {_LAYOUT_HINT}")
    for child in held_out_directories:
        has_generic_word = GENERIC_WORDS & set(tokenize_name(child.name))
        if parse_unqualified_split(child.name) and has_generic_word and len(parent.children) > 1:
            raise InputError(
                f"In {path}, {child.name!r} looks like a split, but its siblings are class directories. "
                "Move it elsewhere; or, if it is a class, list the images in a table."
            )
    for child in parent.children:
        nested_training_directories = filter(_has_train_keyword, child.children)
        if _contains_splits(child) and all(
            len(nested.children) > 1 for nested in nested_training_directories
        ):
            raise InputError(
                f"{path / child.name} has splits and classes of its own, so it is not a class. "
                "Pass that directory as the data."
            )


def _list_class_names(split_tree: DirectoryTree) -> set[str]:
    return {child.name for child in _find_class_parent(split_tree, set()).children}


def _has_train_keyword(tree: DirectoryTree) -> bool:
    return find_split_keyword(tree.name) == "train"


def _contains_splits(tree: DirectoryTree) -> bool:
    """Return whether the children of `tree` are several splits, including `train`, and at most one other."""
    split_by_name = _match_split_names([child.name for child in tree.children])
    other_count = len(tree.children) - len(split_by_name)
    return len(split_by_name) > 1 and "train" in split_by_name.values() and other_count <= 1


def _has_labels(tree: DirectoryTree) -> bool:
    """Return whether `tree` has class directories or a metadata table."""
    return bool(tree.children) or any(map(is_metadata_file, tree.other_files))
