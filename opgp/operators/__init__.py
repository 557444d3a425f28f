"""Lazy block Gram matrices, as `linear_operator.LinearOperator`s."""

from .block import BlockOperator
from .noise import noise_blocks

__all__ = ["BlockOperator", "noise_blocks"]
