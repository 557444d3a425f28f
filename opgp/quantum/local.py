"""Local observables of many qubits, estimated from shots without forming any state."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from .shots import LETTERS, Shots


class LocalObservables(NamedTuple):
    """Estimates of q observables, ready for `opgp.fit(s, values, noise=variances)`.

    Attributes:
        s: the distinct points, (n, p), in the order in which they first occur.
        values: (n, q), NaN where no shot measured one of an observable's Pauli strings.
        variances: (n, q), at least 3/4 of the variance at an expectation of zero. Weights in a fit
            must not follow a value's own error, as the squares of `errors` do near ±1.
        errors: (n, q), standard errors from each value's own shots. They are never zero.
        covariance: (n, q, q), which has their squares on its diagonal, if it was asked for.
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
    found, odds = [], 3.0 ** weights.double()
    for rows in point.argsort(stable=True).split(point.bincount(minlength=len(s)).tolist()):
        matches = ((bases[rows][:, sites] == wanted).all(2) & (weights > 0)).double()
        reads, count = signs[rows][:, sites].prod(2) * matches, counts[rows]
        used = matched = count @ matches
        power = (count @ reads.square() / matched).nan_to_num(1) * (weights > 0)
        if estimator == "shadow":
            _require_uniform(matched, count.sum() / odds * (weights > 0), list(strings))
            reads, matches, used, power = reads * odds, 1 + 0 * matches, count.sum(), power * odds
        shares = count.sqrt()[:, None] / used.clamp_min(1)
        means = count @ reads / used.clamp_min(1)
        influence = ((reads - means * matches) * shares) @ mixing
        scatter = influence.square().sum(0)
        # Shots that all agree leave no scatter. This is about what one dissenting shot would add.
        own = scatter.maximum((2 * power / (used + 1)).square() @ mixing.square())
        expected = power / used.clamp_min(1) - (reads * shares).square().sum(0)
        steady = expected @ mixing.square()  # as if each string had its expected share of shots
        bound = ((reads * shares) @ mixing).square().sum(0) + steady
        bound = (scatter + steady).maximum(0.75 * bound)
        missing = ((used == 0) & (weights > 0)).double() @ mixing.abs() > 0
        values = (means.where(weights > 0, 1) @ mixing).masked_fill(missing, torch.nan)
        second = influence.T @ influence + (own - scatter).diag() if with_covariance else own
        found.append((values, bound.clamp_min(0), own.sqrt(), second))
    values, variances, errors, second = map(torch.stack, zip(*found, strict=True))
    return LocalObservables(s, values, variances, errors, second if with_covariance else None)


def _require_uniform(matched: Tensor, expected: Tensor, strings: list[str]) -> None:
    if (bad := (matched - expected).abs() > 7 * (expected.sqrt() + 1)).any():
        t = int(bad.nonzero()[0])
        raise ValueError(
            f'estimator="shadow" needs uniformly random bases, but {matched[t]:.0f} shots at a '
            f'point measured {strings[t]}, where {expected[t]:.0f} should. Use "matched".'
        )


def _corrected_signs(shots: Shots) -> Tensor:
    """For each bit that was read, an unbiased estimate of its true sign."""
    values = torch.linalg.solve(shots.readout.mT, shots.readout.new_tensor([[1.0], [-1.0]]))[..., 0]
    return torch.where(shots.bits == 0, values[:, 0], values[:, 1])
