"""Local observables of many qubits, estimated from shots without forming any state."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ..solvers.linalg import diagonal
from .shots import LETTERS, Shots


class LocalObservables(NamedTuple):
    """Estimates of q observables, ready for `opgp.fit(s, values, noise=variances)`.

    Attributes:
        s: the distinct points, (n, p), in the order in which they first occur.
        values: (n, q), NaN where no shot measured one of an observable's Pauli strings.
        variances: (n, q), always positive.
        covariance: (n, q, q), between estimates from the same shots, if it was asked for.
    """

    s: Tensor
    values: Tensor
    variances: Tensor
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
    strings = {
        string: t for t, string in enumerate(dict.fromkeys(k for terms in sums for k in terms))
    }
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
    found = []
    for rows in point.argsort(stable=True).split(point.bincount(minlength=len(s)).tolist()):
        matches = (bases[rows][:, sites] == wanted).all(2).double()
        reads, count = signs[rows][:, sites].prod(2) * matches, counts[rows]
        if estimator == "shadow":
            reads, matches = reads * 3.0 ** weights.double(), torch.ones_like(matches)
        used = count @ matches
        means = count @ reads / used.clamp_min(1)
        influence = ((reads - means * matches) / used.clamp_min(1)) @ mixing * count.sqrt()[:, None]
        # Shots that all agree leave no scatter. This is about what one dissenting shot would add.
        size = 3.0 ** weights.double() if estimator == "shadow" else 1.0
        floor = (weights > 0) * (2 * size / (used + 1)).square() @ mixing.square()
        scatter = influence.square().sum(0)
        second = scatter.maximum(floor)
        if with_covariance:
            second = influence.T @ influence + (second - scatter).diag()
        missing = ((used == 0) & (weights > 0)).double() @ mixing.abs() > 0
        values = (means.where(weights > 0, 1) @ mixing).masked_fill(missing, torch.nan)
        found.append((values, second))
    values, second = map(torch.stack, zip(*found, strict=True))
    if with_covariance:
        return LocalObservables(s, values, diagonal(second).clone(), second)
    return LocalObservables(s, values, second, None)


def _corrected_signs(shots: Shots) -> Tensor:
    """For each bit that was read, an unbiased estimate of its true sign."""
    values = torch.linalg.solve(shots.readout.mT, shots.readout.new_tensor([[1.0], [-1.0]]))[..., 0]
    return torch.where(shots.bits == 0, values[:, 0], values[:, 1])
