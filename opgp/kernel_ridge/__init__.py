"""Operator-valued kernel ridge regression."""

from .path import RidgePath, ridge_path
from .single import Ridge, ridge

__all__ = ["Ridge", "RidgePath", "ridge", "ridge_path"]
