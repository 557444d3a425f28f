"""Pairs of processes with a given covariance between them."""

from .kernel import Existence, NoSuchProcess
from .process import JointProcess, Part

__all__ = ["Existence", "JointProcess", "NoSuchProcess", "Part"]
