"""Rendering a synthetic part: its material, lighting and shadow, on a textured background."""

import math

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageFilter

from flaxtune.data.parts.shapes import Fastener, Washer

IMAGE_SIZE = 128
_GRID_COORDINATES = np.linspace(-1.04, 1.04, IMAGE_SIZE, dtype=np.float32)
_METAL_COLORS = (
    (205, 214, 226),  # zinc
    (200, 198, 192),  # stainless steel
    (222, 180, 92),  # brass
    (200, 186, 110),  # yellow zinc
    (92, 92, 100),  # black oxide
    (208, 134, 96),  # copper
)
_BACKGROUND_COLORS = (
    (232, 230, 224),  # paper
    (150, 150, 146),  # concrete
    (206, 172, 126),  # pine
    (122, 88, 62),  # walnut
    (58, 112, 92),  # cutting mat
    (74, 108, 160),  # blue plastic
    (178, 148, 110),  # cardboard
)


def render_part(part: Fastener | Washer, rng: Generator) -> np.ndarray:
    """Render `part` with a random metal, lighting, pose and background, as a uint8 RGB array."""
    light_angle = rng.uniform(0, math.tau)
    rotation_angle = rng.uniform(0, math.tau)
    brightness, coverage = _shade_part(part, light_angle, rng)
    zoom = 1 / rng.uniform(0.8, 0.96)
    cos = zoom * math.cos(rotation_angle)
    sin = zoom * math.sin(rotation_angle)
    center = IMAGE_SIZE / 2
    x, y = center + rng.uniform(-4, 4, 2)
    affine_coefficients = (cos, sin, center - cos * x - sin * y, -sin, cos, center + sin * x - cos * y)
    foreground, mask = (
        Image.fromarray((255 * plane).astype(np.uint8)).transform(
            (IMAGE_SIZE, IMAGE_SIZE), Image.Transform.AFFINE, affine_coefficients, Image.Resampling.BILINEAR
        )
        for plane in (brightness, coverage)
    )

    # Dark and middle tones have the color of the metal, and highlights have the color of the light.
    metal_color = np.array(_METAL_COLORS[rng.integers(len(_METAL_COLORS))]) * rng.uniform(0.85, 1.05)
    palette = [np.interp(np.arange(256), [0, 150, 255], [6, channel, 255]) for channel in metal_color]
    foreground.putpalette(np.stack(palette, axis=1).astype(np.uint8).tobytes())

    image = _render_background(rng)
    shadow_length = rng.uniform(2, 5)
    shadow_angle = light_angle - rotation_angle
    shadow_offset = (
        round(-shadow_length * math.sin(shadow_angle)),
        round(-shadow_length * math.cos(shadow_angle)),
    )
    shadow = mask.reduce(4).filter(ImageFilter.BoxBlur(0.7)).point([value * 5 // 9 for value in range(256)])
    image.paste((10, 10, 14), shadow_offset, shadow.resize(image.size, Image.Resampling.BILINEAR))
    image.paste(foreground.convert("RGB"), mask=mask)
    return np.asarray(image)


def _shade_part(part: Fastener | Washer, light_angle: float, rng: Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the brightness and the coverage (alpha) of the unrotated part, both from 0 to 1."""
    scale, layers = part.build_layers(_GRID_COORDINATES, rng)
    pixel_size = scale * float(_GRID_COORDINATES[1] - _GRID_COORDINATES[0])
    coverage, normal_u, normal_v = np.zeros((3, IMAGE_SIZE, IMAGE_SIZE), np.float32)
    illumination = np.full_like(coverage, 0.6)
    planes = (coverage, normal_u, normal_v, illumination)
    for layer in layers:
        alpha = np.clip(layer.signed_distance / pixel_size + 0.5, 0, 1)
        for plane, value in zip(planes, (1, layer.normal_u, layer.normal_v, layer.illumination), strict=True):
            plane[layer.rows] += alpha * (value - plane[layer.rows])

    light_tilt = rng.uniform(0.25, 0.5)
    glossiness = rng.uniform(6, 22)
    diffuse = normal_u * math.cos(light_angle) + normal_v * math.sin(light_angle)
    squared_slope = normal_u * normal_u + normal_v * normal_v
    specular = 1 / (1 + glossiness * (squared_slope - 2 * light_tilt * diffuse + light_tilt * light_tilt))
    reflection = 0.07 * np.sin(7 * normal_v + 4 * normal_u + rng.uniform(0, math.tau))  # of the environment
    noise = rng.uniform(0.02, 0.09) * (rng.random(coverage.shape, np.float32) - 0.5)
    shading = 0.42 + 0.16 * diffuse - 0.2 * squared_slope + 0.55 * specular + reflection + noise
    return np.clip(illumination * shading, 0, 1), coverage


def _render_background(rng: Generator) -> Image.Image:
    """Return a background with uneven lighting, a horizontal or vertical grain, and per-pixel noise."""
    grid_shape = tuple(rng.permutation([3, int(rng.integers(3, 48))]))
    grain = Image.fromarray(rng.integers(0, 150, grid_shape, np.uint8)).resize(
        (IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BILINEAR
    )
    noise = np.frombuffer(rng.bytes(IMAGE_SIZE * IMAGE_SIZE), np.uint8).reshape(IMAGE_SIZE, IMAGE_SIZE) >> 2
    background = Image.fromarray(np.asarray(grain) + noise)
    base_color = np.array(_BACKGROUND_COLORS[rng.integers(len(_BACKGROUND_COLORS))])
    color = base_color * rng.uniform(0.93, 1.07, 3) * rng.uniform(0.8, 1.1)
    tones = 1 + rng.uniform(0.05, 0.22) * np.linspace(-1, 1, 256)[:, None]
    background.putpalette(np.clip(tones * color, 0, 255).astype(np.uint8).tobytes())
    return background.convert("RGB")
