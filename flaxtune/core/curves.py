"""Learning rate curves: functions from the progress of a phase or run, in [0, 1], to a multiplier.

The multiplier scales every parameter group's learning rate. A phase is one part of a `Schedule`.
By default, warmup starts above 0, so even a one-step phase has a nonzero learning rate.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from flaxtune.core.checks import check_number

Curve = Callable[[Any], Any]


@dataclasses.dataclass(frozen=True)
class _WarmupCurve:
    """A linear warmup followed by a decay, which the subclass provides."""

    warmup: float = 0.15
    start: float = 0.1
    end: float = 0.0

    def __post_init__(self) -> None:
        check_number("warmup", self.warmup, below=1)
        check_number("start", self.start)
        check_number("end", self.end)

    def _compute_multiplier(self, decay_fn: Curve, fraction: Any) -> jax.Array:
        decay_progress = (fraction - self.warmup) / (1 - self.warmup)
        decay_value = self.end + (1 - self.end) * decay_fn(decay_progress)
        warmup_value = self.start + (1 - self.start) * fraction / (self.warmup or 1)
        return jnp.where(fraction < self.warmup, warmup_value, decay_value)


@dataclasses.dataclass(frozen=True)
class WarmupLinear(_WarmupCurve):
    """Linear warmup from `start` to 1 over the fraction `warmup` of the steps, then linear decay to `end`.

    >>> [float(WarmupLinear(warmup=0.5, start=0.5)(fraction)) for fraction in (0, 0.25, 0.5, 0.75, 1)]
    [0.5, 0.75, 1.0, 0.5, 0.0]
    """

    def __call__(self, fraction: Any) -> jax.Array:
        return self._compute_multiplier(lambda progress: 1 - progress, fraction)


@dataclasses.dataclass(frozen=True)
class WarmupCosine(_WarmupCurve):
    """Linear warmup from `start` to 1 over the fraction `warmup` of the steps, then cosine decay to `end`.

    >>> [round(float(WarmupCosine(warmup=0)(fraction)), 2) for fraction in (0, 0.25, 0.5, 1)]
    [1.0, 0.85, 0.5, 0.0]
    """

    def __call__(self, fraction: Any) -> jax.Array:
        return self._compute_multiplier(lambda progress: (1 + jnp.cos(jnp.pi * progress)) / 2, fraction)


@dataclasses.dataclass(frozen=True)
class SlantedTriangle:
    """ULMFiT's slanted triangular learning rate.

    It warms up linearly from `1 / ratio` to 1 over the fraction `warmup` of the steps, then decays linearly
    to `1 / ratio`.

    >>> [float(SlantedTriangle(warmup=0.25, ratio=4)(fraction)) for fraction in (0, 0.25, 1)]
    [0.25, 1.0, 0.25]
    """

    warmup: float = 0.1
    ratio: float = 32.0

    def __post_init__(self) -> None:
        check_number("warmup", self.warmup, below=1)
        check_number("ratio", self.ratio, positive=True)

    def __call__(self, fraction: Any) -> jax.Array:
        return WarmupLinear(self.warmup, start=1 / self.ratio, end=1 / self.ratio)(fraction)
