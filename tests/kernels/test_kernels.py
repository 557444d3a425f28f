import math

import pytest
import torch
from gpytorch import kernels as stock

import opgp
from opgp import kernels
from opgp.kernels.scalar import scalar_gram
from opgp.linalg.stationary import distances_by_column
from opgp.linalg.terms import SeparableTerm
from tests.catalogue import KERNELS, normal, points, positive, scalar
from tests.reference import assert_close, assert_same_gradients


@pytest.mark.parametrize("complex", [False, True])
@pytest.mark.parametrize("name", KERNELS)
def test_blocks_and_gram_are_point_major(name, complex):
    kernel, gram = KERNELS[name](3, complex)
    x1, x2 = points(4), points(5)
    assert_close(kernel.gram(x1.numpy(), x2.tolist()).to_dense(), gram(x1, x2))
    assert_close(kernel.blocks(x1, x2), gram(x1, x2).view(4, 3, 5, 3).transpose(1, 2))


@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5, math.inf])
def test_stationary_kernels_with_repeats_and_a_huge_offset(nu):
    kernel, reference = scalar(nu)
    x = ((points(6) * 1024).round() / 1024)[[0, 1, 2, 3, 4, 5, 5]].requires_grad_()
    far, weights = x + 2.0**31, normal(7, 7)
    actual, expected = scalar_gram(kernel, far, far), reference(x, x)
    assert_close(actual, expected, 1e-14)
    assert_same_gradients(
        (actual * weights).sum(), (expected * weights).sum(), [x, *kernel.parameters()]
    )


def test_the_distances_used_on_cuda():
    a, b = normal(2, 5, 3), normal(2, 4, 3)
    assert_close(distances_by_column(a, b), (a[:, :, None] - b[:, None]).norm(dim=-1))


def test_combinations_of_scalar_kernels_match_gpytorch():
    kernel = stock.ScaleKernel(stock.RBFKernel(active_dims=[1])) * stock.PeriodicKernel(
        active_dims=[0]
    ) + stock.ScaleKernel(stock.LinearKernel(active_dims=[1]))
    x1, x2 = points(5), points(6)
    assert_close(scalar_gram(kernel.double(), x1, x2), kernel(x1, x2).to_dense())


@pytest.mark.parametrize(
    "build",
    [
        lambda: stock.MultitaskKernel(stock.RBFKernel(), 3, rank=2),
        lambda: stock.LCMKernel([stock.RBFKernel(), stock.MaternKernel()], 3),
        lambda: stock.ScaleKernel(KERNELS["separable"](3, False)[0]),
        lambda: stock.MaternKernel(),
    ],
)
def test_stock_kernels_keep_their_structure(build):
    kernel, x = build().double(), points(5)
    gram = kernels.as_operator_kernel(kernel).gram(x)
    assert_close(gram.to_dense(), kernel(x).to_dense())
    assert {type(term) for term in gram.terms} == {SeparableTerm}


def test_a_scalar_kernel_may_multiply_from_the_left():
    (kernel, _), (factor, _), x = KERNELS["separable"](2, True), scalar(), points(4)
    left = kernels.as_operator_kernel(factor * kernel)
    assert_close(left.blocks(x, x), (kernel * factor).blocks(x, x))


@pytest.mark.parametrize("rank", [None, 2])
@pytest.mark.parametrize("complex", [False, True])
def test_covariance_holds_what_it_is_assigned(rank, complex):
    scales = torch.tensor([1e-8, 1, 1e8, 3], dtype=torch.float64)
    matrix = positive(4, complex=complex, rank=rank)
    covariance = opgp.Covariance(4, rank=rank, complex=complex).to(torch.float64)
    assert covariance.is_untouched
    covariance.matrix = matrix * scales * scales[:, None]
    assert_close(covariance.matrix / scales / scales[:, None], matrix)
    assert not covariance.is_untouched
