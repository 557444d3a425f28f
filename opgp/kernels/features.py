"""Kernels as finite sums of features, so that a draw is a function."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..linalg.matrices import mm, on_outputs, semidefinite_root, white_noise
from ..linalg.terms import FactoredTerm, Noise, Term, total
from .algebra import OperatorKernel
from .finite import products_with_features
from .symbolic import Stationary, SymbolicTerm

Draws = Callable[[Tensor], Tensor]
"""Maps points (m, p) to the values of some draws there, (m, d, count)."""


def feature_draws(
    kernel: OperatorKernel,
    point: Tensor,
    features: int | None,
    noise: Noise,
    generator: torch.Generator,
) -> Draws:
    """Prior draws: exact where features are finite, and by random Fourier features elsewhere.

    Args:
        point: any one input, (1, p).
        features: the number of frequencies for each product of stationary kernels, or None if
            none may be needed.
    """
    name, readers = type(kernel).__name__, []
    for term in kernel.lower(point, point):
        if isinstance(term, FactoredTerm):
            readers.append(partial(_factored, noise(term.left.shape[-1])))
            continue
        found = products_with_features(term.scalar) if isinstance(term, SymbolicTerm) else None
        if features is None and not (found and all(own and not p.factors for p, own in found)):
            raise ValueError(
                f"Paths of {name} are approximate, so name the approximation: "
                "features=count for a stationary kernel, or anchors=points for any."
            )
        if not isinstance(term, SymbolicTerm) or not found:
            name = term.scalar.unknown or name if isinstance(term, SymbolicTerm) else name
            raise ValueError(
                f"features= serves Matérn and RBF kernels and their combinations, not {name}. "
                "Pass anchors=points instead."
            )
        root, waves = semidefinite_root(term.coupling), []
        for (weight, factors), own in found:
            count = features if features and (factors or not own) else 1
            frequencies = [_frequencies(factor, count, generator) for factor in factors]
            copies = own[0].shape[1] if own else 1
            amplitudes = on_outputs(root, noise(copies, 2 * count, len(root)))
            waves.append((frequencies, amplitudes * (weight / count) ** 0.5))
        readers.append(partial(_waves, waves))
    return lambda x: total(read(t) for read, t in zip(readers, kernel.lower(x, point), strict=True))


def _factored(weights: Tensor, term: Term | SymbolicTerm) -> Tensor:
    return mm(term.tensors[0], weights)


def _frequencies(factor: Stationary, count: int, generator: torch.Generator) -> Tensor:
    """(p, count), from the spectrum of the profile: normal, or Student's t with 2ν degrees."""
    omega = white_noise(factor.left.shape[1], count, like=factor.left, generator=generator)
    if factor.nu == math.inf:
        return omega
    chi = white_noise(round(2 * factor.nu), count, like=omega, generator=generator)
    return omega * chi.square().sum(0).rsqrt()


def _waves(waves: list[tuple[list[Tensor], Tensor]], term: SymbolicTerm) -> Tensor:
    parts, found = [], products_with_features(term.scalar) or ()
    for (frequencies, amplitudes), (product, own) in zip(waves, found, strict=True):
        angles = term.scalar.left.new_zeros(term.shape[0], amplitudes.shape[1] // 2)
        for factor, omega in zip(product.factors, frequencies, strict=True):
            angles = angles + factor.scaled()[0] @ omega
        values = mm(torch.cat([angles.cos(), angles.sin()], 1), amplitudes.flatten(2))
        values = (values * own[0].T[..., None]).sum(0) if own else values[0]
        parts.append(values.unflatten(1, amplitudes.shape[2:]))
    return total(parts)
