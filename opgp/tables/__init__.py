"""DataFrames as numbers, and results as DataFrames."""

from .columns import Input
from .schema import Labels, Schema

__all__ = ["Input", "Labels", "Schema"]
