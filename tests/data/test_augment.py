import jax
import numpy as np
import pytest
from PIL import Image, ImageEnhance

from flaxtune.data.augment import apply, draw, plain
from flaxtune.data.settings import Augment

IMAGES = np.random.default_rng(0).integers(0, 256, (64, 16, 16, 3), np.uint8)
STRONG_AUGMENT = Augment(flip_vertical=True, crop=0.4, turns=True, colour=0.3)
apply_jitted = jax.jit(apply, static_argnums=0)


def augment_images(augment, view=0, images=IMAGES):
    """Return the augmented images and their augmentation parameters."""
    draws = draw(augment, 0, range(len(images)), view)
    return np.asarray(apply_jitted(augment, images, draws)), draws


def test_parameters_do_not_depend_on_the_rest_of_the_batch():
    expected = draw(STRONG_AUGMENT, 1, [7], 2)[0]
    np.testing.assert_array_equal(draw(STRONG_AUGMENT, 1, [3, 7, 9], [0, 2, 5])[1], expected)


@pytest.mark.parametrize(
    ("seed", "example", "view"), [(2, 7, 1), (-1, 7, 2), (1, 8, 2), (1, 7, 4), (1, 2, 7)]
)
def test_parameters_change_with_the_seed_the_example_and_the_view(seed, example, view):
    baseline = draw(STRONG_AUGMENT, 1, [7], 2)[0]
    assert (draw(STRONG_AUGMENT, seed, [example], view)[0, 3:] != baseline[3:]).all()


def test_parameters_are_uniform_and_uncorrelated():
    jitter = draw(Augment(colour=1), 0, range(20000), 0)[:, -3:]
    np.testing.assert_allclose(np.quantile(jitter, [0.1, 0.5, 0.9]), [-0.8, 0, 0.8], atol=0.02)
    np.testing.assert_allclose(np.corrcoef(np.hstack([jitter[1:], jitter[:-1]]).T), np.eye(6), atol=0.03)


def test_plain_parameters_are_the_identity():
    np.testing.assert_array_equal(apply_jitted(STRONG_AUGMENT, IMAGES, plain(64)), IMAGES)


def test_two_views_are_mirror_images():
    first_view, _ = augment_images(Augment(flip=True), view=0)
    second_view, _ = augment_images(Augment(flip=True), view=1)
    np.testing.assert_array_equal(first_view, second_view[:, :, ::-1])
    assert 16 < (first_view == IMAGES).all(axis=(1, 2, 3)).sum() < 48


@pytest.mark.parametrize(
    ("augment", "list_orientations"),
    [
        (Augment(flip=False), lambda image: [image]),
        (Augment(flip=False, flip_vertical=True), lambda image: [image, image[::-1]]),
        (Augment(flip=False, turns=True), lambda image: [np.rot90(image, count) for count in range(4)]),
        (
            Augment(flip=True, turns=True),
            lambda image: [np.rot90(side, count) for count in range(4) for side in (image, image[:, ::-1])],
        ),
    ],
)
def test_flips_and_rotations_give_exactly_the_expected_orientations(augment, list_orientations):
    images, _ = augment_images(augment, images=np.stack([IMAGES[0]] * 64))
    expected = {image.tobytes() for image in list_orientations(IMAGES[0])}
    assert {image.astype(np.uint8).tobytes() for image in images} == expected


def test_crops_match_pillow():
    images, draws = augment_images(Augment(flip=False, crop=0.4))
    for original, actual, crop in zip(IMAGES, images, draws[:, 3:7].tolist(), strict=True):
        left, trim_x, top, trim_y = crop
        assert 0.4 <= (1 - trim_x) * (1 - trim_y) <= 1
        box = [16 * edge for edge in (left, top, left + 1 - trim_x, top + 1 - trim_y)]
        expected = Image.fromarray(original).resize((16, 16), Image.Resampling.BILINEAR, box)
        np.testing.assert_allclose(actual, expected, atol=1.1)


def test_color_jitter_matches_pillow():
    low_contrast_images = IMAGES // 3 + 70
    images, draws = augment_images(Augment(flip=False, colour=0.3), images=low_contrast_images)
    for original, actual, jitter in zip(low_contrast_images, images, draws[:, -3:], strict=True):
        brightness, contrast, saturation = jitter
        expected = ImageEnhance.Color(Image.fromarray(original)).enhance(1 + saturation)
        expected = ImageEnhance.Contrast(expected).enhance(1 + contrast)
        expected = ImageEnhance.Brightness(expected).enhance(1 + brightness)
        np.testing.assert_allclose(actual, expected, atol=4.5)


def test_output_is_clipped_to_the_8_bit_range():
    images, _ = augment_images(STRONG_AUGMENT)
    assert (images.min(), images.max()) == (0, 255)


def test_disabled_augmentations_add_no_operations():
    hlo_text = apply_jitted.lower(Augment(flip=True), IMAGES, plain(64)).as_text()
    assert hlo_text.count("stablehlo.reverse") == 1
    assert "gather" not in hlo_text
    assert "multiply" not in hlo_text
