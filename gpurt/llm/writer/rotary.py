"""Rotary embedding (RoPE) tables, with linear, Llama 3 and YaRN scaling for longer contexts."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class LinearScaling:
    """Linear RoPE scaling: divides every frequency by `factor`."""

    factor: float

    def interpolation_weights(self, frequencies: Floats, theta: float) -> Floats:
        """Returns for each frequency how far it is scaled, from 0 (kept) to 1 (divided by `factor`)."""
        return np.ones_like(frequencies)


@dataclass(frozen=True)
class Llama3Scaling:
    """Llama 3's RoPE scaling: divides the low frequencies by `factor`, and keeps the high ones."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    trained_positions: int

    def interpolation_weights(self, frequencies: Floats, theta: float) -> Floats:
        turns = frequencies * self.trained_positions / math.tau
        return np.interp(turns, [self.low_freq_factor, self.high_freq_factor], [1.0, 0.0])


@dataclass(frozen=True)
class YarnScaling:
    """YaRN: divides the low frequencies by `factor` along a ramp, and scales by `amplitude`."""

    factor: float
    trained_positions: int
    amplitude: float
    beta_fast: float = 32
    beta_slow: float = 1
    truncate: bool = True

    def interpolation_weights(self, frequencies: Floats, theta: float) -> Floats:
        pairs = len(frequencies)
        first, last = (
            pairs * math.log(self.trained_positions / (math.tau * turns), theta)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        return np.clip((np.arange(pairs, dtype=np.float64) - first) / (last - first or 1e-3), 0, 1)


RopeScaling = LinearScaling | Llama3Scaling | YarnScaling


def rotary_tables(
    positions: int, head_size: int, theta: float, scaling: RopeScaling | None
) -> tuple[Floats, Floats]:
    """Returns RoPE's cosines and sines, each [positions, head_size / 2]."""
    frequencies: Floats = theta ** (-np.arange(0, head_size, 2, dtype=np.float64) / head_size)
    if scaling is not None:
        slowed = scaling.interpolation_weights(frequencies, theta)
        frequencies = frequencies * (1 - slowed + slowed / scaling.factor)
    amplitude = scaling.amplitude if isinstance(scaling, YarnScaling) else 1.0
    angles = np.outer(np.arange(positions), frequencies)
    return amplitude * np.cos(angles), amplitude * np.sin(angles)
