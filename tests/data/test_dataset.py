import shutil
from collections import Counter

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from flaxtune.data.dataset import load
from flaxtune.data.images.loader import scan_images
from flaxtune.data.row_cache import Allowance
from flaxtune.data.settings import Budget, Preprocess, Reading, Splitting
from flaxtune.data.sources import open_source
from flaxtune.data.splitting.evaluation import create_evaluation_dataset
from flaxtune.data.splitting.split import write_splits
from flaxtune.errors import InputError
from flaxtune.tasks.classification import Classification


def list_image_names(**labels_by_split):
    """Return the relative paths of four images for each label of each split."""
    return [
        f"{split}/{label}/{index}.png"
        for split, labels in labels_by_split.items()
        for label in labels
        for index in range(4)
    ]


def load_for_evaluation(data, classes, run_splits_files=()):
    def scan_examples(examples, cache_count):
        return scan_images(examples, Preprocess(8), Allowance(Budget()), cache_count)

    source = Classification(tuple(classes)).parse_targets(open_source(data))
    return create_evaluation_dataset(source, scan_examples, run_splits_files)


@pytest.mark.parametrize("budget", [Budget(), Budget(1e-6, 1), Budget(1e-6, 1e-6), Budget(0, 0)])
def test_names_labels_and_pixels_are_aligned_under_any_budget(pets_directory, load_dataset, budget):
    dataset = load_dataset(pets_directory, budget=budget)
    indices = np.random.default_rng(0).permutation(24)
    for index, image in zip(indices, dataset.images(indices), strict=True):
        np.testing.assert_array_equal(image, Image.open(pets_directory / dataset.names[index]))
        assert dataset.names[index].startswith(dataset.classes[dataset.labels[index]])
    assert sorted(np.concatenate(list(dataset.splits.values()))) == list(range(24))
    assert dataset.images([]).shape == (0, 8, 8, 3)


def test_each_image_is_fetched_once(pets_directory):
    fetch_counts = Counter()

    def count_fetches(example):
        def fetch_content():
            fetch_counts[example.name] += 1
            return example.read_content()

        return example._replace(read_content=fetch_content)

    source = open_source(pets_directory)
    source.examples[:] = map(count_fetches, source.examples)
    load(source, Preprocess(8), Splitting(), Allowance(Budget())).images(range(24))
    assert list(fetch_counts.values()) == [1] * 24


def test_progress_increases_to_the_total(pets_directory):
    calls = []
    load(
        open_source(pets_directory),
        Preprocess(8),
        Splitting(),
        Allowance(Budget()),
        lambda *call: calls.append(call),
    )
    assert calls == sorted(calls)
    assert calls[-1] == (24, 24)


def test_one_error_names_every_unreadable_file(pets_directory, load_dataset):
    truncated_path = pets_directory / "cat/cut.jpg"
    Image.effect_noise((64, 64), 50).save(truncated_path)
    truncated_path.write_bytes(truncated_path.read_bytes()[:-300])
    (pets_directory / "dog/page.jpg").write_text("<html>Not found</html>")
    (pets_directory / "dog/gone.png").symlink_to("nowhere")
    with pytest.raises(InputError, match=r"(?s)3 images.*cut.jpg.*truncated.*gone.png: No such.*page.jpg"):
        load_dataset(pets_directory)


def test_modified_or_deleted_image_is_an_error_unless_cached(pets_directory, load_dataset, write_images):
    cached_dataset = load_dataset(pets_directory)
    uncached_dataset = load_dataset(pets_directory, budget=Budget(0, 0))
    write_images("pets/cat/0.png", like="another")
    (pets_directory / "dog/0.png").unlink()
    assert len(cached_dataset.images(range(24))) == 24
    with pytest.raises(InputError, match=r"(?s)cat/0.png: it has changed.*dog/0.png.*during the run"):
        uncached_dataset.images(range(24))


def test_single_class_is_rejected(write_images, load_dataset):
    with pytest.raises(InputError, match="only one class"):
        load_dataset(write_images("a/1.png"))


def test_empty_validation_split_is_rejected(write_images, load_dataset):
    with pytest.raises(InputError, match="left for the val split"):
        load_dataset(write_images("a/1.png", "b/1.png"))


def test_renaming_files_changes_neither_the_fingerprint_nor_the_order(pets_directory, load_dataset):
    original = load_dataset(pets_directory)
    copy_directory = shutil.copytree(pets_directory, pets_directory.with_name("copy"))
    for path in list(copy_directory.glob("*/*")):
        path.rename(path.with_stem(f"x{99 - int(path.stem)}"))
    renamed = load_dataset(copy_directory)
    assert renamed.fingerprint == original.fingerprint
    expected = original.images(original.splits["train"])
    np.testing.assert_array_equal(renamed.images(renamed.splits["train"]), expected)


def test_fingerprint_changes_with_the_splits_the_labels_and_the_content(
    pets_directory, load_dataset, write_images
):
    datasets = [
        load_dataset(pets_directory),
        load_dataset(pets_directory, val=0.5),
        load_dataset(pets_directory, per_class=2),
    ]
    copy_directory = shutil.copytree(pets_directory, pets_directory.with_name("copy"))
    (pets_directory / "cat/0.png").rename(pets_directory / "dog/was-cat.png")
    write_images("copy/cat/0.png")
    datasets += [load_dataset(pets_directory), load_dataset(copy_directory)]
    assert len({dataset.fingerprint for dataset in datasets}) == 5


@pytest.mark.parametrize(
    ("source_splits", "expected"),
    [
        (["train"], {"train": {"train"}, "val": {"train"}, "test": set()}),
        (["train", "test"], {"train": {"train"}, "val": {"train"}, "test": {"test"}}),
        (["train", "val"], {"train": {"train"}, "val": {"val"}, "test": set()}),
    ],
)
def test_only_a_missing_val_split_is_taken_from_train(write_images, load_dataset, source_splits, expected):
    dataset = load_dataset(write_images(*list_image_names(**dict.fromkeys(source_splits, "ab"))))
    directories_by_split = {
        split: {dataset.names[index].split("/")[0] for index in indices}
        for split, indices in dataset.splits.items()
    }
    assert directories_by_split == expected


def test_class_missing_from_val_keeps_its_index_and_gets_a_note(write_images, load_dataset):
    dataset = load_dataset(write_images(*list_image_names(train="abc", val="ac")))
    assert set(dataset.labels[dataset.splits["val"]]) == {0, 2}
    assert dataset.notes == ["val has no examples of 1 of the 3 classes: 'b'."]


def test_class_missing_from_train_is_rejected(write_images, load_dataset):
    with pytest.raises(InputError, match=r"training data does not have: 'd'"):
        load_dataset(write_images(*list_image_names(train="abc", val="ac"), "val/d/0.png"))


def test_leaked_and_conflicting_images_are_excluded_with_a_note(
    write_images, load_dataset, get_splits_by_name
):
    root = write_images(*list_image_names(train="ab", val="ab", test="ab"))
    write_images("test/b/conflict.png", like="test/a/0.png")
    metadata = PngImagePlugin.PngInfo()
    metadata.add_text("Comment", "saved again")
    Image.open(root / "train/a/0.png").save(root / "val/a/copy.png", pnginfo=metadata)
    dataset = load_dataset(root)
    excluded_names = set(dataset.names) - set(get_splits_by_name(dataset))
    assert excluded_names == {"val/a/copy.png", "test/b/conflict.png", "test/a/0.png"}
    assert all(name in " ".join(dataset.notes) for name in excluded_names)


def test_group_column_keeps_each_group_in_one_split(write_images, load_dataset, get_splits_by_name):
    rows = [(f"{slide}-{tile}.png", "ab"[slide % 2], slide) for slide in range(10) for tile in range(4)]
    table = write_images(*(name for name, _, _ in rows)) / "labels.csv"
    table.write_text(
        "image,label,group\n" + "".join(f"{name},{label},{slide}\n" for name, label, slide in rows)
    )
    grouped_splits = get_splits_by_name(load_dataset(table))
    assert len({(slide, grouped_splits[name]) for name, _, slide in rows}) == 10
    ungrouped_splits = get_splits_by_name(load_dataset(table, Reading(group_column=None)))
    assert len({(slide, ungrouped_splits[name]) for name, _, slide in rows}) > 10


def test_group_that_spans_predefined_splits_is_excluded_from_val(write_images, load_dataset):
    root = write_images("train/a/p1_x.png", "train/b/p2_x.png", "val/a/p1_y.png", "val/a/p3_x.png")
    dataset = load_dataset(root, Reading(group_pattern=r"p\d"))
    assert [dataset.names[index] for index in dataset.splits["val"]] == ["val/a/p3_x.png"]
    assert "'p1'" in dataset.notes[0]


@pytest.fixture
def saved_splits(pets_directory, load_dataset, write_images, tmp_path):
    """A dataset with non-default splits and names that look like formulas, and its splits.csv."""
    write_images(*(f"pets/=odd/-{index}.png" for index in range(3)))
    dataset = load_dataset(pets_directory, val=0.4, test=0.3)
    splits_file = tmp_path / "run/splits.csv"
    splits_file.parent.mkdir()
    write_splits(dataset, splits_file)
    return dataset, splits_file


def test_splits_csv_escapes_spreadsheet_formulas(saved_splits):
    _, splits_file = saved_splits
    assert "'=odd/-0.png,'=odd," in splits_file.read_text()


def test_splits_csv_reproduces_the_splits_as_a_setting_and_as_data(
    saved_splits, pets_directory, load_dataset, get_splits_by_name
):
    original, splits_file = saved_splits
    assert get_splits_by_name(load_dataset(pets_directory)) != get_splits_by_name(original)
    for reloaded in (load_dataset(pets_directory, file=str(splits_file)), load_dataset(splits_file)):
        assert get_splits_by_name(reloaded) == get_splits_by_name(original)
        assert reloaded.fingerprint == original.fingerprint


def test_folds_preserve_the_test_split_of_a_splits_csv(
    saved_splits, pets_directory, load_dataset, get_splits_by_name
):
    original, splits_file = saved_splits
    folds = [
        get_splits_by_name(load_dataset(pets_directory, file=str(splits_file), folds=2, fold=fold))
        for fold in (0, 1)
    ]
    for name, split in get_splits_by_name(original).items():
        assert {fold[name] for fold in folds} == ({"test"} if split == "test" else {"train", "val"})


def test_splits_file_without_content_hashes_matches_by_name(
    pets_directory, load_dataset, get_splits_by_name, tmp_path
):
    splits_file = tmp_path / "custom.csv"
    splits_file.write_text("image,split\n" + "".join(f"cat\\{index}.png,test\n" for index in range(6)))
    dataset = load_dataset(pets_directory, file=str(splits_file))
    assert {get_splits_by_name(dataset)[f"cat/{index}.png"] for index in range(6)} == {"test"}
    assert "18 examples are not in" in dataset.notes[0]


def test_splits_file_that_matches_no_example_is_rejected(pets_directory, load_dataset, tmp_path):
    splits_file = tmp_path / "custom.csv"
    splits_file.write_text("image,split\nother.png,test\n")
    with pytest.raises(InputError, match="lists none"):
        load_dataset(pets_directory, file=str(splits_file))


def test_renamed_examples_of_a_parent_run_keep_their_splits(
    pets_directory, load_dataset, write_images, get_splits_by_name, tmp_path
):
    parent = load_dataset(pets_directory, val=0.4, test=0.3)
    splits_file = tmp_path / "splits.csv"
    write_splits(parent, splits_file)
    (pets_directory / "cat").rename(pets_directory / "kitten")
    write_images(*(f"pets/{label}/new{index}.png" for label in ("dog", "emu") for index in range(9)))
    actual = get_splits_by_name(
        load_dataset(pets_directory, parent_splits_file=splits_file, stratify="exact")
    )
    assert all(
        actual[name.replace("cat", "kitten")] == split for name, split in get_splits_by_name(parent).items()
    )


def test_folds_are_rejected_for_the_data_of_a_parent_run(saved_splits, pets_directory, load_dataset):
    _, splits_file = saved_splits
    with pytest.raises(InputError, match="folds"):
        load_dataset(pets_directory, parent_splits_file=splits_file, folds=3)


def test_value_range_is_fitted_to_the_training_split(load_dataset, tmp_path):
    levels = {"train/a": 30000, "train/b": 30510, "val/a": 30102, "val/b": 60000}
    for directory, level in levels.items():
        (tmp_path / directory).mkdir(parents=True)
        Image.fromarray(np.full((8, 8), level, np.uint16)).save(tmp_path / directory / "x.png")
    dataset = load_dataset(tmp_path)
    assert dataset.preprocess.value_range == (30000, 30510)
    actual = {
        name.removesuffix("/x.png"): int(dataset.images([index]).mean())
        for index, name in enumerate(dataset.names)
    }
    assert actual == {"train/a": 0, "train/b": 255, "val/a": 51, "val/b": 255}


def test_evaluation_notes_the_training_images(pets_directory, load_dataset, tmp_path):
    training_dataset = load_dataset(pets_directory)
    write_splits(training_dataset, tmp_path / "splits.csv")
    dataset = load_for_evaluation(pets_directory, training_dataset.classes, [tmp_path / "splits.csv"])
    train_count = len(training_dataset.splits["train"])
    assert f"{train_count} of these 24 images are training images" in dataset.notes[0]


def test_evaluation_rejects_a_class_that_the_model_lacks(pets_directory):
    with pytest.raises(InputError, match="the model does not have: 'cat'"):
        Classification(("cats", "dog")).stack_targets(load_for_evaluation(pets_directory, ["cats", "dog"]))


def test_evaluation_uses_all_examples_and_the_class_indices_of_the_model(pets_directory):
    shutil.rmtree(pets_directory / "cat")
    dataset = load_for_evaluation(pets_directory, ["ant", "cat", "dog"])
    assert dataset.labels[dataset.splits["test"]].tolist() == [2] * 12


def test_evaluation_uses_the_same_test_split_as_training(write_images, load_dataset):
    def get_test_images(dataset):
        return {
            dataset.names[index]: dataset.get_batch([index]).tobytes() for index in dataset.splits["test"]
        }

    write_images("test/a/copy.png", like="train/a/0.png")
    root = write_images(*list_image_names(train="ab", val="ab", test="ab"))
    expected = get_test_images(load_dataset(root))
    assert get_test_images(load_for_evaluation(root, "ab")) == expected
    assert len(expected) == 8
