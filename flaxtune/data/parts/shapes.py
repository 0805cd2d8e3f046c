"""The geometry of screws, bolts and washers, as layers of surface patches seen from above.

The coordinate `u` runs down the rows, with shape [size, 1], and `v` along the columns, with shape [1, size].
A fastener lies along `u`, with its head at 0 and tilted toward the camera so that its drive is visible. Its
dimensions are in units of the shank radius. Scalars are Python floats, so that arrays stay in float32.
"""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.random import Generator


class Layer(NamedTuple):
    """A surface patch. Later layers occlude earlier ones."""

    rows: slice  # the image rows that its arrays cover
    signed_distance: np.ndarray  # to its edge; positive inside
    normal_u: np.ndarray | float
    normal_v: np.ndarray | float
    illumination: np.ndarray | float  # the fraction of the light that reaches it


class Head(NamedTuple):
    """The shape of a fastener's head."""

    radius: float
    height: float
    dome_height: float = 0.0
    side_count: int = 0  # 0 for a round head
    is_conical: bool = False
    flange_radius: float = 0.0


class _Tilt(NamedTuple):
    """The sine and cosine of the angle between a fastener's axis and the image plane."""

    sin: float
    cos: float


@dataclass(frozen=True)
class Fastener:
    """A screw or a bolt."""

    head: Head
    drive: str | None  # "slotted", "phillips", "torx" or "socket"
    length: float
    is_wood_screw: bool = False  # with a coarse thread and a pointed tip
    unthreaded_fraction: float = 0.0  # of the shank

    def build_layers(self, coordinates: np.ndarray, rng: Generator) -> tuple[float, list[Layer]]:
        """Return the scale from `coordinates` to the part's units, and the layers on that square grid."""
        tilt_angle = rng.uniform(0.55, 0.8)
        spin_angle = rng.uniform(0, math.tau)
        tilt = _Tilt(math.sin(tilt_angle), math.cos(tilt_angle))
        length = self.length * rng.uniform(0.88, 1.12)
        head = self.head._replace(radius=self.head.radius * rng.uniform(0.95, 1.05))
        shank_start = head.height * tilt.cos
        start = -math.hypot(head.radius * tilt.sin, head.dome_height * tilt.cos)
        end = shank_start + length * tilt.cos + tilt.sin
        scale = max(end - start, 8.5) / 2
        u = coordinates[:, None] * scale + (start + end) / 2
        v = coordinates[None, :] * scale

        layers = [self._build_shank(u, v, shank_start, length, tilt)]
        if head.flange_radius:
            flange = Head(head.flange_radius, 0.25)
            layers.append(_build_head_side(u - shank_start, v, flange, 0, tilt))
            layers.append(
                _build_head_top(u - shank_start, v, flange, None, 0, tilt)._replace(illumination=0.8)
            )
        layers.append(_build_head_side(u, v, head, spin_angle, tilt))
        layers.append(_build_head_top(u, v, head, self.drive, spin_angle, tilt))
        return scale, layers

    def _build_shank(self, u: np.ndarray, v: np.ndarray, start: float, length: float, tilt: _Tilt) -> Layer:
        rows = _find_rows(u, 0, start + length * tilt.cos + 1)
        axial_position = (u[rows] - start - tilt.sin * np.sqrt(np.maximum(1 - v * v, 0))) / tilt.cos
        pitch = 1.35 if self.is_wood_screw else 0.66
        thread_depth = 0.42 if self.is_wood_screw else 0.17
        thread_phase = (axial_position / pitch + 0.25 * v) * math.tau
        is_threaded = axial_position > (self.unthreaded_fraction * length if self.unthreaded_fraction else -9)
        crest = 0.5 + 0.5 * np.cos(thread_phase)
        groove = (1 - (crest * crest if self.is_wood_screw else crest)) * is_threaded
        radius = (1.12 if self.is_wood_screw else 1) - thread_depth * groove
        if self.is_wood_screw:
            radius = radius * np.sqrt(np.clip((length - axial_position) / 3, 1e-3, 1))
        signed_distance = np.minimum(radius - np.abs(v), (length - axial_position) * tilt.cos)
        lateral_normal = np.clip(v / radius, -1, 1)
        head_shadow = np.clip(0.45 + 0.3 * axial_position, 0.45, 1)
        axial_slope = 0.55 * np.sin(thread_phase) * is_threaded + 0.3 * tilt.sin
        normal_u = axial_slope * (1 - lateral_normal * lateral_normal)
        return Layer(rows, signed_distance, normal_u, 0.92 * lateral_normal, (1 - 0.5 * groove) * head_shadow)


@dataclass(frozen=True)
class Washer:
    """A washer, with an outer radius of 1."""

    hole_radius: float
    is_split: bool = False
    is_cupped: bool = False
    is_square: bool = False
    teeth: Literal["inner", "outer"] | None = None

    def build_layers(self, coordinates: np.ndarray, rng: Generator) -> tuple[float, list[Layer]]:
        """Return the scale from `coordinates` to the part's units, and the layers on that square grid."""
        scale = rng.uniform(1.15, 1.5)
        cos_tilt = rng.uniform(0.7, 1.0)
        spin_angle = rng.uniform(0, math.tau)
        hole_radius = self.hole_radius * rng.uniform(0.93, 1.07)
        rows = _find_rows(coordinates[:, None] * scale, -1.15, 1.25)
        u = coordinates[rows, None] * scale / cos_tilt
        v = coordinates[None, :] * scale
        radius = np.sqrt(u * u + v * v) + 1e-6
        x, y = _rotate_coordinates(u, v, spin_angle)

        outer_distance = 0.8 - np.maximum(np.abs(x), np.abs(y)) if self.is_square else 1 - radius
        inner_distance = radius - hole_radius
        if self.teeth:
            tooth_count = int(rng.integers(9, 13))
            notch_depth = 0.2 * np.clip(0.5 + 2 * np.sin(tooth_count * np.arctan2(x, y)), 0, 1)
            if self.teeth == "outer":
                outer_distance = outer_distance - notch_depth
            else:
                inner_distance = inner_distance - notch_depth
        signed_distance = np.minimum(outer_distance, inner_distance)
        if self.is_split:
            signed_distance = np.minimum(signed_distance, np.maximum(np.abs(y - 0.3 * x) - 0.06, -x))

        bevel_width = (1 - hole_radius) / 2 if self.is_cupped else 0.06
        outer_bevel = np.clip(1 - outer_distance / bevel_width, 0, 1)
        inner_bevel = np.clip(1 - inner_distance / bevel_width, 0, 1)
        slope = 0.8 * (outer_bevel - inner_bevel) + 0.1
        twist = 0.18 * y if self.is_split else 0.0
        tool_marks = 1 + 0.04 * np.sin(radius * rng.uniform(30, 60))  # concentric rings
        thickness = (0.22 if self.is_split else 0.12) * math.sqrt(1 - cos_tilt * cos_tilt) + 0.02
        pixel_size = scale * float(coordinates[1] - coordinates[0])
        side_distance = np.roll(signed_distance, round(thickness / pixel_size), axis=0)
        side_layer = Layer(rows, side_distance, 0.7, 0.0, 0.55)
        top_layer = Layer(rows, signed_distance, slope * u / radius + twist, slope * v / radius, tool_marks)
        return scale, [side_layer, top_layer]


def _build_head_side(u: np.ndarray, v: np.ndarray, head: Head, spin_angle: float, tilt: _Tilt) -> Layer:
    """Return the layer for the side wall of a head."""
    rows = _find_rows(u, -head.radius * tilt.sin, head.radius * tilt.sin + head.height * tilt.cos)
    u = u[rows]
    radius: np.ndarray | float = head.radius
    if head.is_conical:
        taper = np.clip((u - 0.5) / (head.height * tilt.cos + 0.3), 0, 1)
        radius = head.radius - (head.radius - 0.9) * taper
    if head.side_count:
        angle_step = math.tau / head.side_count
        angles = spin_angle % angle_step + angle_step * np.arange(-head.side_count, head.side_count)
        first_index = int(np.argmin(np.abs(angles + math.pi / 2)))
        visible_angles = angles[first_index : first_index + head.side_count // 2 + 1]  # of the corners
        corner_v = head.radius * np.sin(visible_angles)
        elevation = np.interp(v, corner_v, head.radius * np.cos(visible_angles)).astype(np.float32)
        face_indices = np.clip(np.searchsorted(corner_v, v) - 1, 0, len(visible_angles) - 2)
        lateral_normal = np.sin(visible_angles[face_indices] + angle_step / 2).astype(np.float32)
        lateral_distance = float(corner_v[-1]) - np.abs(v)
    else:
        lateral_normal = np.clip(v / radius, -1, 1)
        lateral_distance = radius - np.abs(v)
        elevation = radius * np.sqrt(1 - lateral_normal * lateral_normal)
    distance_from_top = u - tilt.sin * elevation
    distance_from_bottom = head.height * tilt.cos - distance_from_top
    signed_distance = np.minimum(np.minimum(lateral_distance, distance_from_bottom), distance_from_top + 0.15)
    normal_u = (tilt.sin + 0.25 * head.is_conical) * np.sqrt(1 - lateral_normal * lateral_normal)
    return Layer(rows, signed_distance, 0.8 * normal_u, 0.92 * lateral_normal, 0.8)


def _build_head_top(
    u: np.ndarray, v: np.ndarray, head: Head, drive: str | None, spin_angle: float, tilt: _Tilt
) -> Layer:
    """Return the layer for the top face of a head, with its drive recess."""
    near_extent = head.radius * tilt.sin
    far_extent = math.hypot(head.radius * tilt.sin, head.dome_height * tilt.cos)
    rows = _find_rows(u, -far_extent, near_extent)
    u = u[rows]
    # In these coordinates, the face has a radius of 1.
    x = u / np.where(u < 0, np.float32(far_extent), np.float32(near_extent))
    y = v / head.radius
    if head.side_count:
        radius = _compute_polygon_radius(x, y, head.side_count, spin_angle)
    else:
        radius = np.sqrt(x * x + y * y)
    edge_bevel = 0.6 * np.clip((radius - 0.86) / 0.14, 0, 1)
    curvature = 0.1 + 0.75 * min(1, head.dome_height / head.radius * 1.6) + edge_bevel
    normal_u = 0.75 * curvature * x - 0.15
    normal_v = 0.8 * curvature * y
    illumination: np.ndarray | float = 1.0
    if drive:
        drive_u = (u + 0.55 * head.dome_height * tilt.cos) / tilt.sin
        drive_distance = _compute_drive_distance(drive, drive_u, v, spin_angle)
        drive_mask = np.clip(drive_distance / 0.1 + 0.5, 0, 1)
        illumination = 1 - drive_mask * np.clip(0.62 + 1.2 * drive_distance, 0, 0.88)
    return Layer(rows, (1 - radius) * near_extent, normal_u, normal_v, illumination)


def _compute_drive_distance(drive: str, u: np.ndarray, v: np.ndarray, spin_angle: float) -> np.ndarray:
    """Return the signed distance to the outline of a drive recess, which is positive inside."""
    x, y = map(np.abs, _rotate_coordinates(u, v, spin_angle))
    if drive == "slotted":
        return 0.27 - x
    if drive == "phillips":
        cross_distance = np.minimum(0.21 - np.minimum(x, y), 1.25 - np.maximum(x, y))
        return np.maximum(cross_distance, 0.5 - 0.7 * (x + y))
    if drive == "torx":
        return 0.85 + 0.18 * np.cos(6 * np.arctan2(x, y)) - np.sqrt(x * x + y * y)
    return 1.0 - _compute_polygon_radius(u, v, 6, spin_angle)


def _compute_polygon_radius(u: np.ndarray, v: np.ndarray, side_count: int, corner_angle: float) -> np.ndarray:
    """Return a norm that is 1 on the regular polygon with circumradius 1 and a corner at `corner_angle`."""
    projections = [
        np.abs(_rotate_coordinates(u, v, corner_angle + (index + 0.5) * math.tau / side_count)[0])
        for index in range(side_count // 2)
    ]
    return np.max(projections, axis=0) / math.cos(math.pi / side_count)


def _rotate_coordinates(u: np.ndarray, v: np.ndarray, angle: float) -> tuple[np.ndarray, np.ndarray]:
    return u * math.cos(angle) + v * math.sin(angle), v * math.cos(angle) - u * math.sin(angle)


def _find_rows(u: np.ndarray, low: float, high: float) -> slice:
    """Return the rows in which `u` is between `low` and `high`, with a margin for antialiasing."""
    return slice(*np.searchsorted(u[:, 0], [low - 0.1, high + 0.1]))
