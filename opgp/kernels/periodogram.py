"""Finding the frequencies in unevenly sampled data, for kernels to start from."""

import math

import torch
from torch import Tensor

from ..linalg.matrices import slices, squared_modulus


def sinusoids(
    x: Tensor, y: Tensor, count: int, *, complex: bool, alike: bool = False
) -> tuple[Tensor, Tensor]:
    """Takes the strongest sinusoid out of y, (n, d) with NaN for gaps, `count` times.

    Each output counts equally, unless they are `alike` in their units.

    Returns:
        The frequencies, (count, p), in radians per unit of x, and the amplitudes, (count, d).
    """
    x, seen = x - x.mean(0), ~y.isnan()
    counts = seen.sum(0).clamp_min(1)
    sizes = (squared_modulus(y).nansum(0) / counts).sqrt().clamp_min(1e-300)
    sizes = sizes.max().expand(sizes.shape) if alike else sizes
    rest = (y.nan_to_num() / sizes).to(x.dtype.to_complex())
    peaks, amplitudes = x.new_zeros(count, x.shape[1]), []
    for peak in peaks:
        for column in min(x.shape[1], 2) * list(range(x.shape[1])):  # by coordinates, twice round
            grid = _frequencies(x, column, peak, signed=complex or column > 0)
            chunks = slices(len(grid), 2**21 // len(x))
            power = torch.cat(
                [squared_modulus(_waves(x, grid[c]).mH @ rest).sum(1) for c in chunks]
            )
            peak.copy_(grid[power.argmax()])
        wave = _waves(x, peak[None])
        amplitude = (wave.mH @ rest) / counts * (1 if complex or not peak.any() else 2)
        rest = (rest - (wave @ amplitude if complex else (wave @ amplitude).real)) * seen
        amplitudes.append(amplitude * sizes)
    return peaks, torch.cat(amplitudes)


def _frequencies(x: Tensor, column: int, others: Tensor, *, signed: bool) -> Tensor:
    """Up to the Nyquist frequency of the mean spacing, an eighth of a peak's width apart."""
    values = x[:, column].unique()
    top = 4 * (min(len(values), round(len(x) ** (1 / x.shape[1])) + 1, 2000) - 1)
    steps = torch.arange(-top * signed, top + 1).to(x)
    grid = others.repeat(len(steps), 1)
    grid[:, column] = steps * math.pi / 4 / (values[-1] - values[0]).clamp_min(1e-300)
    return grid


def _waves(x: Tensor, frequencies: Tensor) -> Tensor:
    return torch.exp(1j * (x @ frequencies.T))
