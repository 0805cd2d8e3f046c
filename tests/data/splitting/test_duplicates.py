"""Near-duplicate images share a split, within a run and across warm starts."""

import io
import shutil

import numpy as np
import pytest
from PIL import Image, ImageDraw

from flaxtune.data.settings import Reading
from flaxtune.data.splitting.history import write_split_history
from flaxtune.data.splitting.split import write_splits
from flaxtune.errors import InputError
from tests.helpers.scenes import make_scene

# By file name suffix: a function that returns a near-duplicate of an image and the options to save it with.
COPY_TRANSFORMS = {
    "resaved.jpg": lambda image: (image, {"quality": 60}),
    "smaller.jpg": lambda image: (image.resize((70, 50)), {"quality": 80}),
    "larger.png": lambda image: (image.resize((300, 300)), {}),
    "other.webp": lambda image: (image, {"quality": 70}),
}


def save_image(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


def write_originals(directory, seeds=range(40)):
    for seed in seeds:
        save_image(make_scene(seed), directory / "ab"[seed % 2] / f"{seed}-first.jpg", quality=95)
    return directory


def write_copies(directory, seeds=range(40), suffixes=COPY_TRANSFORMS):
    for seed in seeds:
        for suffix in suffixes:
            image, options = COPY_TRANSFORMS[suffix](make_scene(seed))
            save_image(image, directory / "ab"[seed % 2] / f"{seed}-{suffix}", **options)
    return directory


def get_image_id(name):
    """Return the integer with which the file name starts."""
    return int(name.rpartition("/")[2].partition("-")[0])


def get_id_split_pairs(splits_by_name):
    return {(get_image_id(name), split) for name, split in splits_by_name.items()}


def save_run(dataset, directory):
    directory.mkdir()
    write_splits(dataset, directory / "splits.csv")
    write_split_history(dataset.history, directory)
    return directory / "splits.csv"


def make_low_contrast_image(rng):
    return np.clip(rng.normal((40, 60, 80), 2, (64, 64, 3)), 0, 255).astype(np.uint8)


def make_image_with_defect(rng):
    image = make_scene(0)
    x, y = rng.integers(0, 120, 2)
    ImageDraw.Draw(image).rectangle((x, y, x + 5, y + 5), fill=tuple(rng.choice([0, 255], 3)))
    return np.asarray(image)


def make_fixed_camera_frame(rng):
    return np.clip(np.asarray(make_scene(0)) + rng.normal(0, 6, (128, 128, 3)), 0, 255).astype(np.uint8)


def make_offset_16_bit_image(rng):
    offset = np.uint16(7000 + 20 * rng.integers(2000))
    return np.asarray(make_scene(0).convert("L")).astype(np.uint16) // 4 + offset


def test_near_duplicates_share_a_split_and_are_scored_once(tmp_path, load_dataset, get_splits_by_name):
    splits_by_name = get_splits_by_name(load_dataset(write_copies(write_originals(tmp_path))))
    id_split_pairs = get_id_split_pairs(splits_by_name)
    assert len(id_split_pairs) == 40
    for held_out_split in ("val", "test"):
        image_count = sum(split == held_out_split for _, split in id_split_pairs)
        assert 0 < list(splits_by_name.values()).count(held_out_split) == image_count


def test_near_duplicate_in_a_predefined_test_split_is_excluded(tmp_path, load_dataset):
    write_originals(tmp_path / "train", range(20))
    write_originals(tmp_path / "test", range(20, 26))
    write_copies(tmp_path / "test", range(4), ["smaller.jpg"])
    dataset = load_dataset(tmp_path)
    assert sorted(get_image_id(dataset.names[index]) for index in dataset.splits["test"]) == list(
        range(20, 26)
    )


@pytest.mark.parametrize(
    "make_image",
    [make_low_contrast_image, make_image_with_defect, make_fixed_camera_frame, make_offset_16_bit_image],
)
def test_similar_but_distinct_images_are_not_duplicates(load_dataset, make_image):
    rng = np.random.default_rng(0)
    dataset = load_dataset(([make_image(rng) for _ in range(100)], [0, 1] * 50))
    assert sum(map(len, dataset.splits.values())) >= 98
    assert 15 < len(dataset.splits["val"]) + len(dataset.splits["test"]) < 45


def test_duplicates_are_detected_across_dtypes(load_dataset):
    train_images = [np.asarray(make_scene(seed)) for seed in range(20)]
    test_images = [train_images[0] / 255, train_images[1].astype(np.uint16) * 257, np.asarray(make_scene(99))]
    dataset = load_dataset({"train": (train_images, [0, 1] * 10), "test": (test_images, [0, 1, 1])})
    assert [dataset.names[index] for index in dataset.splits["test"]] == ["test/2"]


def test_resized_images_keep_their_splits_through_a_chain_of_runs(tmp_path, load_dataset, get_splits_by_name):
    first = load_dataset(write_originals(tmp_path / "first"), val=0.3, test=0.3)
    first_file = save_run(first, tmp_path / "first_run")
    second = load_dataset(write_originals(tmp_path / "second", range(50, 70)), parent_splits_file=first_file)
    shutil.rmtree(tmp_path / "first")
    copies_directory = write_copies(tmp_path / "third", suffixes=["smaller.jpg"])
    expected = get_id_split_pairs(get_splits_by_name(first))
    assert get_id_split_pairs(get_splits_by_name(load_dataset(copies_directory))) != expected
    third = load_dataset(copies_directory, parent_splits_file=save_run(second, tmp_path / "second_run"))
    assert get_id_split_pairs(get_splits_by_name(third)) == expected


@pytest.mark.parametrize("argument", ["parent_splits_file", "file"])
def test_splits_csv_alone_matches_images_with_changed_metadata(
    tmp_path, load_dataset, get_splits_by_name, argument
):
    directory = write_originals(tmp_path / "photos")
    original = load_dataset(directory, val=0.3, test=0.3)
    write_splits(original, tmp_path / "splits.csv")
    for path in directory.glob("*/*"):
        content = path.read_bytes()
        path.write_bytes(content[:2] + b"\xff\xfe\0\x07rated" + content[2:])  # inserts a JPEG comment
        assert np.array_equal(Image.open(path), Image.open(io.BytesIO(content)))
    assert get_splits_by_name(
        load_dataset(directory, **{argument: str(tmp_path / "splits.csv")})
    ) == get_splits_by_name(original)


def test_new_examples_of_a_group_get_its_split_from_the_parent_run(
    tmp_path, load_dataset, get_splits_by_name
):
    def write_tiles(directory, tile):
        for slide in range(20):
            save_image(make_scene(100 * tile + slide), directory / "ab"[slide % 2] / f"{slide}-{tile}.png")
        return directory

    reading = Reading(group_pattern=r"^\d+")
    parent = load_dataset(write_tiles(tmp_path / "parent", 1), reading, val=0.4, test=0.3)
    splits_file = save_run(parent, tmp_path / "parent_run")
    child = load_dataset(write_tiles(tmp_path / "child", 2), reading, parent_splits_file=splits_file)
    assert get_id_split_pairs(get_splits_by_name(child)) == get_id_split_pairs(get_splits_by_name(parent))


@pytest.fixture(params=[("north", "south", "east"), ("x", "y", "z"), ("1", "2", "3"), ("c", "a", "b")])
def three_group_table(request, write_images):
    """A table of 60 images in groups of 4, 8 and 48, whose names vary their hashes."""
    groups = np.repeat(request.param, [4, 8, 48])
    rows = [(f"{index}.png", "ab"[index % 2], group) for index, group in enumerate(groups)]
    table = write_images(*(name for name, _, _ in rows)) / "labels.csv"
    table.write_text("image,label,group\n" + "".join(",".join(row) + "\n" for row in rows))
    return table


def test_dominant_group_is_assigned_to_train(three_group_table, load_dataset):
    assert len(load_dataset(three_group_table).splits["train"]) == 48


def test_fold_that_holds_out_a_dominant_group_is_rejected(three_group_table, load_dataset):
    with pytest.raises(InputError, match=r"3 groups.*group_column"):
        for fold in range(3):
            load_dataset(three_group_table, folds=3, fold=fold, test=0)
