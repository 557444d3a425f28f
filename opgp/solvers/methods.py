"""Densities and conditioning, by whichever method the solver stands for."""

from ..linalg.plans import Solver
from .approximate import Inducing, Iterative
from .base import Conditioning
from .exact import Exact, exactly
from .inducing import Variational
from .iterative import MatrixFree

__all__ = ["Conditioning", "Exact", "exactly", "method"]


def method(solver: Solver | None) -> type[Conditioning]:
    if isinstance(solver, Inducing):
        return Variational
    return MatrixFree if isinstance(solver, Iterative) else Exact
