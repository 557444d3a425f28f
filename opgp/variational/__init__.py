"""Models that train on minibatches, through GPyTorch's variational objectives."""

from .likelihood import MultiOutputLikelihood
from .model import VariationalModel

__all__ = ["MultiOutputLikelihood", "VariationalModel"]
