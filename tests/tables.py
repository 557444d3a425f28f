"""Kernels on the points 0, 1, ..., n - 1 with any Gram matrix."""

import torch

from opgp import kernels
from tests.catalogue import normal


class Table(kernels.OperatorKernel):
    def __init__(self, gram, d=1):
        super().__init__()
        gram = torch.as_tensor(gram)
        gram = gram.to(torch.complex128 if gram.is_complex() else torch.float64)
        self.matrix = torch.atleast_2d(gram)
        self.table = table(self.matrix, d, d)

    def blocks(self, x1, x2):
        return self.table(x1, x2)


def table(matrix, d, e):
    """The function of two lists of points whose blocks (d, e) are those of `matrix`."""
    blocks = matrix.reshape(len(matrix) // d, d, -1, e).transpose(1, 2)
    return lambda x1, x2: blocks[x1[:, 0].long()][:, x2[:, 0].long()]


def sites(n):
    return torch.arange(n, dtype=torch.float64)


def exact(rows):
    return torch.tensor(rows, dtype=torch.float64)


def random_gram(size, rank=None, complex=True):
    root = normal(size, size + 2 if rank is None else rank, complex=complex)
    return root @ root.mH


def blockwise(matrix, n):
    return torch.block_diag(*n * [matrix])
