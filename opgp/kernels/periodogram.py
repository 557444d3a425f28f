"""Finding the frequencies in unevenly sampled data, for kernels to start from."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._utils.arrays import ArrayLike, as_inputs, as_tensor, spread
from ..linalg.matrices import mm, slices, squared_modulus, sum_rows

HARMONICS = 6
"""How many harmonics a season has by default. They can form any pattern of twelve months."""

_FEWEST = 6  # times, below which no period is sought
_FINE = 8  # frequencies in a bin, which is one cycle in the whole series
_GUARD = 1.25  # bins on each side of a peak that belong to it
_WINDOW = 24  # bins on each side of those, from which its background is judged
_STANDS_OUT = 4.0  # nats of surprise, which chance gives at one frequency in fifty
_CAUTION = 2.5  # nats taken off each gain, for the size and the shape that a season must learn
_LAG = 5  # spacings over which curvature is measured, so that noise hardly enters it
_ROUNDING = 1e-24  # the power that is left of a straight line of size 1


class Period(NamedTuple):
    """A period that `periods` found.

    Attributes:
        length: in the units of x.
        gain: roughly the log evidence that a season of this length adds to the earlier ones, in
            nats. The search over all lengths is allowed for, so it is seldom positive by chance.
    """

    length: float
    gain: float


@torch.no_grad()
def periods(
    x: ArrayLike,
    y: ArrayLike,
    count: int = 1,
    *,
    harmonics: int = HARMONICS,
    known: Sequence[float] = (),
) -> list[Period]:
    """Finds the periods of a series, one after another, in time about linear in its length.

    The series is interpolated at its typical spacing, and a straight line is removed. Each peak of
    the periodogram is then judged against the frequencies beside it, so any smooth spectrum counts
    as background. A fundamental is preferred to its stronger harmonic, and the harmonics of a
    period count as explained. A period is longer than two spacings, and needs about four cycles to
    show a gain. Where no peak shows one, the strongest is returned.

    Args:
        x: the times, (n,) or (n, 1), in any order and at any spacing.
        y: the values, (n,) or (n, d), real or complex, with NaN for gaps. A season in any one
            output counts.
        count: the most periods to return.
        harmonics: how many a period has. With 1, each sinusoid is a period of its own.
        known: periods that are already explained.

    Returns:
        Pairs of a length and a gain, in the order in which they were taken. There are fewer than
        `count` if no peak is left, as with under six times or with values on a straight line.

    Raises:
        ValueError: if x has several columns or is not finite, y has other rows or is infinite,
            `count` is negative, or `harmonics` or a known period is not positive.

    Examples:
        >>> import numpy as np
        >>> from opgp.kernels.periodogram import periods
        >>> months = np.arange(120.0)
        >>> y = 0.1 * months + (months % 12 > 8) + 0.2 * np.cos(months**2)
        >>> [(round(length), gain > 0) for length, gain in periods(months, y)]
        [(12, True)]
    """
    times, values = as_inputs(x, "x").cpu().double(), as_tensor(y, "y").cpu()
    if times.shape[1] != 1:
        raise ValueError(f"x must be one column of times, but has {times.shape[1]} columns.")
    if values.shape[:1] != times.shape[:1] or values.isinf().any():
        raise ValueError(
            f"y must have a row of finite values or NaN for each of the {len(times)} x."
        )
    if count < 0 or harmonics < 1 or not all(length > 0 for length in known):
        raise ValueError("harmonics and known periods must be positive, and count at least 0.")
    if len(times) < _FEWEST or (even := _evenly(times[:, 0], values)) is None:
        return []
    taken = [even.span / length for length in known]
    found: list[Period] = []
    while len(found) < count and (peak := _Spectrum(even, taken, harmonics).peak()) is not None:
        taken.append(peak[0])
        found.append(Period(even.span / peak[0], peak[1]))
    return found


class _Even(NamedTuple):
    """Real series at even times."""

    series: Tensor  # (channels, m)
    span: float  # m spacings
    floor: Tensor  # the power of the errors of interpolation, which repeat if the gaps do
    seen: Tensor  # (m,): whether some observation is near


def _evenly(x: Tensor, y: Tensor) -> _Even | None:
    """The real and imaginary parts of y, interpolated at the typical spacing of x."""
    y = y.reshape(len(x), -1)
    y = torch.cat([y.real, y.imag.where(~y.isnan(), torch.nan)], 1) if y.is_complex() else y
    seen = ~y.isnan()
    x, row = x.unique(return_inverse=True)
    y = sum_rows(y.double().nan_to_num(), row, len(x)) / sum_rows(seen.double(), row, len(x))
    y = y[:, (~y.isnan()).sum(0) >= _FEWEST]
    x, y = (values[~y.isnan().all(1)] for values in (x, y))
    if (n := len(x)) < _FEWEST:
        return None
    gaps, middle = x.diff(), x[n // 4 : n - n // 4]
    usual = gaps[(gaps / gaps.median() - 1).abs() < 0.5].mean()  # as of months, which differ
    step = max(usual.item(), middle.diff().mean().item() / 4)  # bursts do not set it
    ends = torch.searchsorted(x, x + 8 * n * step, right=True)  # far points are left out
    first = int((ends - torch.arange(n, device="cpu")).argmax())
    span = (x[ends[first] - 1] - x[first]).item()
    if (m := round(span / step) + 1) < _FEWEST:
        return None
    x, grid = (x - x[first]) * ((m - 1) / span), torch.arange(m, device="cpu").to(x)
    channels, sags = [], []
    for column in y.T:
        times, values = x[~column.isnan()], column[~column.isnan()]
        after = torch.searchsorted(times, grid).clamp(1, len(times) - 1)
        gap = times[after] - times[after - 1]
        share = ((grid - times[after - 1]) / gap).clamp(0, 1)
        channels.append(values[after - 1].lerp(values[after], share))
        sags.append((share * (1 - share) * gap**2 / 2).clamp_max(_LAG))  # for a curvature of 1
    series = torch.stack(channels)
    series = series / series.abs().amax(1, keepdim=True).clamp_min(1e-300)
    bends = series.roll(_LAG, 1) - 2 * series + series.roll(-_LAG, 1)
    sag = torch.stack(sags)
    errors = sag * bends / _LAG**2 * ((grid >= _LAG) & (grid < m - _LAG))
    return _Even(series, span * m / (m - 1), _power(errors, []) + _ROUNDING, sag.amin(0) < _LAG)


class _Spectrum:
    """The periodogram of even series, less a line and the harmonics of the frequencies `taken`.

    Frequencies count cycles in the whole series. Arrays are (channels, frequencies).
    """

    def __init__(self, even: _Even, taken: list[float], harmonics: int) -> None:
        self.size, self.harmonics = even.series.shape[1], harmonics
        removed = [h * f for f in taken for h in range(1, harmonics + 1)]
        self.power = _power(even.series, removed)
        # The line across a long gap keeps the background smooth, but it moves the peaks.
        self.sharp = None if even.seen.all() else _power(even.series, removed, even.seen)
        self.floor = even.floor
        self.cycles = torch.arange(self.power.shape[1], device="cpu").to(self.power) / _FINE
        self.tops = _tops(self.power) & (self.cycles >= 1)
        whole = _power(even.series, []) if taken else self.power
        for frequency in taken:
            self.tops &= ~self._explained(frequency, whole)

    def _explained(self, frequency: float, whole: Tensor) -> Tensor:
        """Where its harmonics lie, with the flanks that a drifting shape gives them.

        Those past the last are included unless they stand above the ones before them, as a day does
        among the harmonics of a week. `whole` is the power before anything was taken.
        """
        order = (self.cycles / frequency).round().clamp_min(1)
        near = (self.cycles - order * frequency).abs() < min(2, frequency / 3)
        late = near & (order > self.harmonics / 2) & (order <= self.harmonics)
        level = (whole * late).amax(1, keepdim=True) * (self.harmonics > 1)
        return near & ((order <= self.harmonics) | (self.power < 2 * level))

    def _surprise(self, index: Tensor, counted: Tensor) -> Tensor:
        """Of the powers at `index`, against the mean of the `counted` ones on either side.

        If a power is ρ times the mean of m others of the same law, chance exceeds it with
        probability (1 + ρ/m)^-m, and the surprise is minus the logarithm of that. A background
        falls with frequency, so only the m bins below count as evidence. Those above can only raise
        the mean.
        """
        # Sums run down from the top, so that strong low frequencies take no digits from the rest.
        both = torch.cat([self.power * counted, counted[None]])
        sums = nn.functional.pad(both.flip(1).cumsum(1).flip(1), (0, 1))
        width, guard, last = _FINE * _WINDOW, round(_FINE * _GUARD), len(self.cycles)
        low = (index - guard - width).maximum(index // 4).clamp_min(_FINE // 2)
        below = sums[:, low] - sums[:, (index - guard + 1).maximum(low)]
        high = (index + guard).clamp_max(last)
        above = sums[:, high] - sums[:, (high + width).clamp_max(last)]
        means = [side[:-1] / side[-1].clamp_min(1) for side in (below, above)]
        ratio = self.power[:, index] / (means[0].maximum(means[1]) + self.floor[:, index])
        bins = (below[-1] / _FINE).clamp_min(1e-3)
        return bins * (ratio / bins).log1p()

    def _search(self, cycles: Tensor) -> Tensor:
        """What the search costs in nats, if all octaves and all channels are equally likely."""
        return (cycles * math.log(self.size) * len(self.power)).log() + _CAUTION

    def _moved(self, channel: int, index: int) -> float:
        """The frequency of that peak, judged without the long gaps if there are any."""
        if self.sharp is not None:
            near = _tops(self.sharp)[channel] & ((self.cycles - self.cycles[index]).abs() < 2)
            near &= (self.cycles >= 1) & (self.cycles < self.size / 2 - 0.5)
            if near.any():
                return _vertex(self.sharp[channel], int((self.sharp[channel] * near).argmax()))
        return _vertex(self.power[channel], index)

    def _family(self, channel: int, index: int) -> tuple[float, float]:
        """The best fundamental of which that peak is a harmonic, and its gain."""
        peak, moved = _vertex(self.power[channel], index), self._moved(channel, index)
        near_top = nn.functional.max_pool1d(self.tops.to(self.power), 5, 1, 2)
        orders, found = torch.arange(1, self.harmonics + 1, device="cpu").to(self.power), []
        for order in range(1, max(min(self.harmonics, int(peak / 2)), 1) + 1):
            frequency = peak / order
            at = (orders * frequency * _FINE).round().long()
            at = at[at < len(self.cycles)]
            apart = (self.cycles + frequency / 2) % frequency - frequency / 2
            counted = (apart.abs() > min(_GUARD, frequency / 3)) | (self.cycles < frequency / 2)
            surprise = (self._surprise(at, counted) * near_top[:, at])[channel]
            others = (
                (surprise - _STANDS_OUT).clamp_min(0).index_fill(0, at.new_tensor(order - 1), 0)
            )
            doubt = 0 if order == 1 else _CAUTION + math.log(order)
            found.append(((surprise[order - 1] + others.sum()).item() - doubt, frequency))
        gain, frequency = max(found)
        return frequency * moved / peak, gain - self._search(self.cycles[index]).item()

    def peak(self) -> tuple[float, float] | None:
        """The best fundamental frequency and its gain, or None if there is no peak."""
        tops = self.tops & (self.cycles < self.size / 2 - 0.5)
        if not tops.any():
            return None
        every = torch.arange(len(self.cycles), device="cpu")
        clearest = self._surprise(every, every >= 0) - self._search(self.cycles)
        power = self.power if self.sharp is None else self.sharp
        strongest = power / power.sum(1, keepdim=True).clamp_min(1e-300)
        clear, strong = (
            self._family(*divmod(int(score.where(tops, -math.inf).argmax()), len(every)))
            for score in (clearest, strongest)
        )
        return clear if clear[1] > max(strong[1], 0) else strong


def _tops(power: Tensor) -> Tensor:
    return (power == nn.functional.max_pool1d(power, 3, 1, 1)) & (power > _ROUNDING)


def _vertex(power: Tensor, index: int) -> float:
    """The frequency at the top of the parabola through a local maximum and its neighbours."""
    before, top, after = power[index - 1 : index + 2].tolist()
    return (index + (before - after) / (2 * (before + after) - 4 * top or 1)) / _FINE


def _power(series: Tensor, frequencies: list[float], seen: Tensor | None = None) -> Tensor:
    """Of what a line and those sinusoids leave at the times `seen`, tapered at both ends."""
    m = series.shape[1]
    t = (torch.arange(m, dtype=series.dtype, device="cpu")[:, None] + 0.5) / m
    taper = (math.pi / 2 * (t.minimum(1 - t) / 0.125).clamp_max(1)).sin().square()
    taper = taper if seen is None else taper * seen[:, None]
    angles = math.tau * t * t.new_tensor(frequencies)
    design = torch.cat([t**0, t - 0.5, angles.cos(), angles.sin()], 1)
    inverse = torch.linalg.pinv(design.T @ (taper * design), hermitian=True, rtol=1e-10)
    rest = (series - series @ (taper * design) @ inverse @ design.T) * taper.T
    return squared_modulus(torch.fft.rfft(rest, _FINE * m)) / m


def detrended(x: Tensor, y: Tensor) -> Tensor:
    """y, (n, d) with NaN for gaps, less each output's least-squares plane in x, (n, p)."""
    design = nn.functional.pad((x - x.mean(0)) / spread(x), (1, 0), value=1.0)
    normal = torch.stack([design.T @ (design * seen[:, None]) for seen in ~y.isnan().T])
    slopes = mm(
        torch.linalg.pinv(normal, hermitian=True), mm(design.T, y.nan_to_num()).T[..., None]
    )
    return y - mm(design, slopes[..., 0].T)


def mixture_peaks(x: Tensor, y: Tensor, count: int, *, complex: bool) -> tuple[Tensor, Tensor]:
    """`sinusoids` after detrending, for the components of a spectral mixture.

    If there are several and the trend is stronger than the last, that one takes the trend, at a
    frequency of zero.
    """
    rest = detrended(x, y)
    peaks, amplitudes = sinusoids(x, rest, count, complex=complex)
    sizes, trend = (squared_modulus(part).nanmean(0).nan_to_num() for part in (y, y - rest))
    trend = trend * (1 if complex else 2)  # as the squared amplitude of a wave of that power
    if count > 1 and ((trend - squared_modulus(amplitudes[-1])) / sizes).nansum() > 0:
        peaks[-1], amplitudes[-1] = 0, trend.sqrt()
    return peaks, amplitudes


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
