"""Symbolic terms as a state space.

A Matérn kernel times an inner product of features is a sum of Matérn processes, each multiplied by
one feature. For a season those are the two coordinates of each harmonic, in a frame that rotates
with it. A trend, or a season that never drifts, multiplies processes of rate zero.
"""

import torch
from torch import Tensor

from ..linalg.markov import MARKOV_TERMS, MODULATED_TERMS
from ..linalg.terms import FactoredTerm, Term, Terms
from .finite import Features, products_with_features
from .symbolic import Lowered, Stationary, SymbolicTerm


def markov_terms(terms: Lowered) -> Terms | None:
    """The terms in state-space form, followed by the factored ones as they are.

    The result is None unless every other term is a sum of Matérn kernels of the same times, each
    perhaps multiplied by kernels with finitely many features.
    """
    factored = [term for term in terms if isinstance(term, FactoredTerm)]
    parts: list[tuple[tuple[Stationary, ...], Tensor, Features | None]] = []
    for term in (term for term in terms if not isinstance(term, FactoredTerm)):
        if not isinstance(term, SymbolicTerm) or not (found := products_with_features(term.scalar)):
            return None
        parts += [(factors, w * term.coupling, features) for (w, factors), features in found]
        last = term.scalar
    if not parts or any(len(factors) > 1 for factors, _, _ in parts):
        return None
    times = next((factors[0] for factors, _, _ in parts if factors), last)
    flat = Stationary(times.left, times.right, 0.5, times.left.new_zeros(1, 1))
    chain: list[Term] = []
    for factors, coupling, features in parts:
        part = factors[0] if factors else flat
        if part.nu not in MARKOV_TERMS or part.left.shape[1:] != (1,):
            return None
        if not (torch.equal(part.left, times.left) and torch.equal(part.right, times.right)):
            return None
        plain = part.left[:, 0], part.right[:, 0], part.rates.reshape(()), coupling
        if features is None:
            chain.append(MARKOV_TERMS[part.nu](*plain))
            continue
        pairs = zip(features[0].unbind(1), features[1].unbind(1), strict=True)
        chain += [MODULATED_TERMS[part.nu](*plain, *amplitudes) for amplitudes in pairs]
    return (*chain, *factored)
