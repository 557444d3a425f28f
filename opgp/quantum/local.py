"""Local observables of many qubits, estimated from shots without forming any state."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .shots import LETTERS, Shots


class LocalObservables(NamedTuple):
    """Estimates of q observables, ready for `opgp.fit(s, values, noise=variances)`.

    `Measurements.local_observables` returns it.

    Attributes:
        s: the distinct points, (n, p), in the order in which they first occur.
        values: (n, q), NaN where no shot measured one of an observable's Pauli strings.
        variances: (n, q), at least 3/4 of the variance at an expectation of zero. Weights in a fit
            must not follow a value's own error, as the squares of `errors` do near ±1.
        errors: (n, q), standard errors from each value's own shots. They are never zero.
        covariance: (n, q, q), which has their squares on its diagonal, if it was asked for.

    Examples:
        >>> from opgp import quantum
        >>> counts = [{"00": 3, "01": 1}]
        >>> data = quantum.Measurements.from_counts([0], "ZZ", counts, bit_order="big")
        >>> data.local_observables(["ZI", "ZZ"]).values.tolist()
        [[1.0, 0.5]]
    """

    s: Tensor
    values: Tensor
    variances: Tensor
    errors: Tensor
    covariance: Tensor | None


def estimate(
    parts: Sequence[tuple[Shots, Tensor]],
    s: Tensor,
    sums: list[dict[str, float]],
    estimator: Literal["matched", "shadow"],
    with_covariance: bool,
) -> LocalObservables:
    """`parts` pairs shots with the point of each of their rows."""
    if estimator not in ("matched", "shadow"):
        raise ValueError(f'estimator must be "matched" or "shadow", not {estimator!r}.')
    names = list(dict.fromkeys(string for terms in sums for string in terms))
    strings = {string: t for t, string in enumerate(names)}
    mixing = torch.zeros(len(strings), len(sums), dtype=torch.float64)
    for column, terms in enumerate(sums):
        for string, coefficient in terms.items():
            mixing[strings[string], column] = coefficient
    letters = torch.tensor([[LETTERS.index(letter) for letter in string] for string in strings])
    weights = letters.count_nonzero(1)
    # Each string as its few sites, padded with one more site that always matches and reads +1.
    sites = letters.argsort(dim=1, descending=True, stable=True)[:, : max(int(weights.max()), 1)]
    wanted = letters.gather(1, sites)
    sites = sites.where(wanted > 0, letters.shape[1])

    pad = torch.nn.functional.pad
    point = torch.cat([at[shots.row] for shots, at in parts])
    bases = pad(torch.cat([shots.bases for shots, _ in parts]), (0, 1))
    signs = pad(torch.cat([_corrected_signs(shots) for shots, _ in parts]), (0, 1), value=1.0)
    counts = torch.cat([shots.counts for shots, _ in parts])
    found, odds = [], 3.0 ** weights.double()
    for rows in point.argsort(stable=True).split(point.bincount(minlength=len(s)).tolist()):
        rows = rows[counts[rows] > 0]
        matches = ((bases[rows][:, sites] == wanted).all(2) & (weights > 0)).double()
        reads, count = signs[rows][:, sites].prod(2) * matches, counts[rows]
        used = matched = count @ matches
        power = (count @ reads.square() / matched).nan_to_num(1) * (weights > 0)
        means = averages = count @ reads / matched.clamp_min(1)
        deviations, extra, dissent = reads - averages * matches, 0 * means, 0 * means
        if estimator == "shadow" and len(rows):
            used, design = count.sum(), _Design.of(bases[rows], count)
            design.require_uniform(matched, sites, weights, names)
            reads, means, power = reads * odds, averages * matched * odds / used, power * odds
            # The share of the shots that match is random too, but only from one draw to the next.
            luck = averages * matches * odds - means
            deviations = deviations * odds + design.shots_per_draw**0.5 * luck
            sizes = averages.abs().where(matched > 0, 1) * (weights > 0)
            surprise = sizes.square() * (odds - 1) - count @ luck.square() / used
            extra = max(design.shots_per_draw - 1, 0) * surprise / used
            dissent = 2 * odds * sizes * design.shots_per_draw / (used + design.shots_per_draw)
        shares = count.sqrt()[:, None] / used.clamp_min(1)
        influence = (deviations * shares) @ mixing
        scatter = influence.square().sum(0)
        # Shots or draws that all agree leave no scatter. This is about what one dissent would add.
        own = scatter.maximum(dissent.maximum(2 * power / (used + 1)).square() @ mixing.square())
        # These terms give the variance as if each string had its expected share of the shots.
        expected = power / used.clamp_min(1) - (reads * shares).square().sum(0)
        steady = expected @ mixing.square()
        at_zero = ((reads * shares) @ mixing).square().sum(0) + steady
        bound = (scatter + steady + extra @ mixing.square()).maximum(0.75 * at_zero)
        missing = ((used == 0) & (weights > 0)).double() @ mixing.abs() > 0
        values = (means.where(weights > 0, 1) @ mixing).masked_fill(missing, torch.nan)
        second = influence.T @ influence + (own - scatter).diag() if with_covariance else own
        found.append((values, bound.clamp_min(0), own.sqrt(), second))
    values, variances, errors, second = map(torch.stack, zip(*found, strict=True))
    return LocalObservables(s, values, variances, errors, second if with_covariance else None)


class _Design(NamedTuple):
    """How the shots at one point were dealt out to randomly drawn bases.

    Attributes:
        measured: for each qubit, whether every shot measured it.
        shots_per_draw: the factor on the variance of a basis's share of the shots, against a new
            draw for each shot. It is 0 if every basis got the same share.
        most_per_draw: the most shots for each draw that the records allow.
    """

    shots: float
    measured: Tensor
    shots_per_draw: float
    most_per_draw: float

    @classmethod
    def of(cls, bases: Tensor, counts: Tensor) -> "_Design":
        """From records in the order of their measurement, with `bases` (records, qubits).

        Records do not say where one draw ends, so a draw is taken to be the largest block that
        divides every run of one basis. If the spread of the shots over the bases contradicts that,
        as when shots are shuffled or draws are unequal, the spread itself gives the factor.
        """
        measured, shots = (bases > 0).all(0), counts.sum().item()
        letters = (bases * measured).numpy()
        basis = np.unique(letters.view(f"V{letters.shape[1]}")[:, 0], return_inverse=True)[1]
        run = np.cumsum(np.diff(basis, prepend=basis[0]) != 0)
        totals, runs = (np.bincount(group, counts.numpy()) for group in (basis, run))
        if len(totals) == 1:  # one basis shows no sign of having been drawn
            return cls(shots, measured, 1.0, 1.0)
        block, common = (float(np.gcd.reduce(sizes.astype(np.int64))) for sizes in (runs, totals))
        chance = 3.0 ** -min(int(measured.sum()), 20)  # of one basis; past that none repeats
        spread = max(float(totals @ totals) / shots - shots * chance, 0) / (1 - chance)
        # If the blocks are the draws, spread / block is Pearson's χ² over its degrees of freedom.
        half = counts.new_tensor((1 / chance - 1) / 2)
        fits = 1e-3 < torch.special.gammainc(half, half * spread / block) < 1 - 1e-3
        # While most bases are unseen, few were drawn twice.
        typical = float(np.median(totals)) if len(totals) * chance < 0.5 else 1.0
        most = max(common, typical, float(runs @ runs) / shots)
        return cls(shots, measured, block if fits else spread, most)

    def require_uniform(
        self, matched: Tensor, sites: Tensor, weights: Tensor, strings: list[str]
    ) -> None:
        """`matched` counts the shots that measured each string, which acts on `sites`."""
        expected, draw = self.shots / 3.0 ** weights.double() * (weights > 0), self.most_per_draw
        skipped = self.measured[sites].sum(1) < weights
        uneven = (matched - expected).abs() > 7 * ((expected * draw).sqrt() + draw)
        if (bad := skipped | uneven).any():
            t = int(bad.nonzero()[0])
            cause = (
                f"some settings leave out a qubit of {strings[t]}"
                if skipped[t]
                else f"{matched[t]:.0f} shots at a point measured {strings[t]}, where "
                f"{expected[t]:.0f} should"
            )
            raise ValueError(
                f'estimator="shadow" needs uniformly random bases, but {cause}. Use "matched".'
            )


def _corrected_signs(shots: Shots) -> Tensor:
    """For each bit that was read, an unbiased estimate of its true sign."""
    values = torch.linalg.solve(shots.readout.mT, shots.readout.new_tensor([[1.0], [-1.0]]))[..., 0]
    return torch.where(shots.bits == 0, values[:, 0], values[:, 1])
