"""Kernels as finite sums of features, so that a draw is a function."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..linalg.matrices import mm, on_outputs, semidefinite_root, white_noise
from ..linalg.terms import FactoredTerm, Noise, Term, total
from .algebra import OperatorKernel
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
    """Prior draws: exact for factored terms, and by random Fourier features for stationary ones.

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
        if features is None:
            raise ValueError(
                f"Paths of {name} are approximate, so name the approximation: "
                "features=count for a stationary kernel, or anchors=points for any."
            )
        if not isinstance(term, SymbolicTerm) or (products := term.scalar.products()) is None:
            name = term.scalar.unknown or name if isinstance(term, SymbolicTerm) else name
            raise ValueError(
                f"features= serves Matérn and RBF kernels and their combinations, not {name}. "
                "Pass anchors=points instead."
            )
        root, waves = semidefinite_root(term.coupling), []
        for weight, factors in products:
            frequencies = [_frequencies(factor, features, generator) for factor in factors]
            amplitudes = on_outputs(root, noise(2 * features, len(root)))
            waves.append((frequencies, amplitudes * (weight / features) ** 0.5))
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
    parts = []
    for (frequencies, amplitudes), product in zip(waves, term.scalar.products() or (), strict=True):
        angles = term.scalar.left.new_zeros(term.shape[0], len(amplitudes) // 2)
        for factor, omega in zip(product.factors, frequencies, strict=True):
            angles = angles + factor.scaled()[0] @ omega
        values = mm(torch.cat([angles.cos(), angles.sin()], 1), amplitudes.flatten(1))
        parts.append(values.unflatten(1, amplitudes.shape[1:]))
    return total(parts)
