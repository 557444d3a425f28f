"""Learning hyperparameters with no tuning."""

from .fit import ConvergenceWarning, fit
from .search import Search, Trial

__all__ = ["ConvergenceWarning", "Search", "Trial", "fit"]
