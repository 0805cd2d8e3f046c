from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flaxtune.data.settings import Splitting
from flaxtune.data.splitting.assign import SplitRecord, assign_splits, find_excess_examples

CLASS_SIZES = st.lists(st.integers(1, 60), min_size=1, max_size=4)
SALTS = st.integers(0, 10**6)
STRATIFY_MODES = st.sampled_from(["stable", "exact"])
SPLITTINGS = st.builds(Splitting, stratify=STRATIFY_MODES, folds=st.sampled_from([None, 3]))


def make_linked_record(label, content_id, group_id):
    """Return a record that is an exact duplicate of those with the same `content_id // 2`."""
    group = None if group_id is None else f"g{group_id}"
    return SplitRecord(label, f"c{content_id}", f"d{content_id // 2}", group)


LINKED_RECORDS = st.lists(
    st.builds(make_linked_record, st.sampled_from("abc"), st.integers(0, 40), st.none() | st.integers(0, 9)),
    max_size=60,
)


def make_records(class_sizes, salt=0):
    """Return unrelated records, labeled with the index of their class. `salt` varies their content."""
    return [
        SplitRecord(str(label), f"{salt}/{label}/{index}", f"{salt}/{label}/{index}")
        for label, size in enumerate(class_sizes)
        for index in range(size)
    ]


def get_splits_by_record(records, splitting=None):
    return dict(zip(records, assign_splits(records, splitting or Splitting()), strict=True))


def count_by_label_and_split(splits_by_record):
    return Counter((record.label, split) for record, split in splits_by_record.items())


@given(CLASS_SIZES, SALTS, STRATIFY_MODES)
def test_small_classes_fill_train_then_val_then_test(class_sizes, salt, stratify):
    class_sizes = [1, 2, 3, *class_sizes]
    splits = get_splits_by_record(make_records(class_sizes, salt), Splitting(stratify=stratify))
    counts = count_by_label_and_split(splits)
    for label, size in enumerate(class_sizes):
        assert all(counts[str(label), split] for split in ("train", "val", "test")[:size])


@given(CLASS_SIZES, SALTS)
def test_exact_stratification_is_within_one_example(class_sizes, salt):
    splitting = Splitting(val=0.2, test=0.1, stratify="exact")
    counts = count_by_label_and_split(get_splits_by_record(make_records(class_sizes, salt), splitting))
    for label, size in enumerate(class_sizes):
        assert abs(counts[str(label), "val"] - 0.2 * size) <= 1
        assert abs(counts[str(label), "test"] - 0.1 * size) <= 1


def test_stable_stratification_is_within_three_standard_deviations():
    class_sizes = [4000, 1000]
    counts = count_by_label_and_split(get_splits_by_record(make_records(class_sizes)))
    for label, size in enumerate(class_sizes):
        for split in ("val", "test"):
            assert abs(counts[str(label), split] - 0.15 * size) < 3 * (size * 0.15 * 0.85) ** 0.5


@given(CLASS_SIZES, SALTS, st.integers(1, 50))
def test_adding_data_moves_only_the_sole_example_of_a_class_in_a_split(class_sizes, salt, added_count):
    old_splits = get_splits_by_record(make_records(class_sizes, salt))
    new_splits = get_splits_by_record(make_records([size + added_count for size in [*class_sizes, 5]], salt))
    old_counts = count_by_label_and_split(old_splits)
    for record, split in old_splits.items():
        assert new_splits[record] == split or old_counts[record.label, split] == 1


@given(LINKED_RECORDS, SPLITTINGS, st.randoms())
def test_splits_do_not_depend_on_the_order_of_records(records, splitting, rng):
    shuffled_records = rng.sample(records, len(records))
    assert get_splits_by_record(records, splitting) == get_splits_by_record(shuffled_records, splitting)


@given(LINKED_RECORDS, SPLITTINGS)
def test_duplicates_and_groups_share_a_split(records, splitting):
    assignments = list(zip(records, assign_splits(records, splitting), strict=True))
    for first, first_split in assignments:
        for second, second_split in assignments:
            is_duplicate = first.exact_duplicate_id == second.exact_duplicate_id
            is_same_group = first.group and first.group == second.group
            assert first_split == second_split or not (is_duplicate or is_same_group)


def test_group_keeps_its_split_as_it_grows():
    def split_groups(group_size):
        records = [
            SplitRecord("a", f"{group}/{index}", f"{group}/{index}", f"g{group}")
            for group in range(60)
            for index in range(group_size)
        ]
        return get_splits_by_record(records)

    assert split_groups(2).items() <= split_groups(5).items()


@given(st.lists(st.integers(6, 40), min_size=1, max_size=3), SALTS, STRATIFY_MODES)
def test_folds_partition_the_examples_outside_the_test_split(class_sizes, salt, stratify):
    records = make_records(class_sizes, salt)
    folds = [assign_splits(records, Splitting(folds=4, fold=fold, stratify=stratify)) for fold in range(4)]
    for record_splits in zip(*folds, strict=True):
        assert sorted(record_splits) in (["test"] * 4, ["train", "train", "train", "val"])
    labels = [record.label for record in records]
    for splits in folds:
        assert len(set(zip(labels, splits, strict=True))) == 3 * len(class_sizes)


def test_sole_example_of_a_class_is_in_train_for_every_fold():
    splits = {assign_splits(make_records([1]), Splitting(folds=3, fold=fold))[0] for fold in range(3)}
    assert splits == {"train"}


@given(CLASS_SIZES, SALTS, SPLITTINGS, st.randoms())
def test_pinned_examples_and_their_duplicates_get_the_pinned_split(class_sizes, salt, splitting, rng):
    pinned_records = [
        record._replace(pinned_split=rng.choice(["train", "val", "test"]))
        for record in make_records(class_sizes, salt)
    ]
    duplicates = [record._replace(pinned_split=None, content_hash="resaved") for record in pinned_records]
    splits = assign_splits(pinned_records + duplicates + make_records(class_sizes, salt + 1), splitting)
    assert splits[: 2 * len(pinned_records)] == [record.pinned_split for record in pinned_records] * 2


def test_smaller_per_class_selects_a_subset_of_a_larger_one():
    records = make_records([30, 4])

    def select_indices(per_class):
        return set(range(34)) - set(find_excess_examples(records, ["train"] * 34, per_class))

    assert select_indices(5) < select_indices(10)
    assert Counter(records[index].label for index in select_indices(5)) == {"0": 5, "1": 4}


def test_large_groups_approximate_the_exact_fractions():
    records = [
        SplitRecord("ab"[index % 2], str(index), str(index), f"g{index // 50}") for index in range(400)
    ]
    splits = assign_splits(records, Splitting(stratify="exact"))
    assert Counter(splits) == {"train": 300, "val": 50, "test": 50}


@pytest.mark.parametrize("copy_count", [1, 3, 10])
def test_near_duplicates_do_not_bias_the_split_fractions(copy_count):
    records = [
        SplitRecord("a", f"file {index}", index, duplicate_id=index // copy_count)
        for index in range(1000 * copy_count)
    ]
    splits = assign_splits(records, Splitting())
    fractions = [splits.count(split) / len(records) for split in ("val", "test")]
    assert fractions == pytest.approx([0.15] * 2, abs=0.04)
