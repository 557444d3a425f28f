"""Recognising the operators with which GPyTorch's likelihoods add noise."""

import torch
from linear_operator import LinearOperator
from linear_operator.operators import (
    ConstantDiagLinearOperator,
    DiagLinearOperator,
    KroneckerProductLinearOperator,
)
from torch import Tensor


def noise_blocks(operator: LinearOperator | Tensor, d: int) -> Tensor | None:
    """The (d, d) diagonal blocks of `operator`, or None if it is not known to be block diagonal.

    The result has shape (..., n, d, d), or (..., 1, d, d) if all points share one block.
    """
    if isinstance(operator, KroneckerProductLinearOperator) and len(operator.linear_ops) == 2:
        points, outputs = operator.linear_ops
        if isinstance(points, DiagLinearOperator) and outputs.shape[-1] == d:
            weights = noise_blocks(points, 1)
            return weights * outputs.to_dense()[..., None, :, :]
    if isinstance(operator, ConstantDiagLinearOperator):
        return torch.diag_embed(operator.diag_values[..., None].expand(*operator.batch_shape, 1, d))
    if isinstance(operator, DiagLinearOperator):
        return share_rows(torch.diag_embed(operator.diagonal().unflatten(-1, (-1, d))))
    return None


def share_rows(blocks: Tensor) -> Tensor:
    """One block in place of n equal ones, unless each needs a gradient of its own."""
    first = blocks[..., :1, :, :]
    return first if not blocks.requires_grad and (blocks == first).all() else blocks
