"""Learning hyperparameters with no tuning."""

from .fit import fit
from .search import ConvergenceWarning, Search, Trial

__all__ = ["ConvergenceWarning", "Search", "Trial", "fit"]
