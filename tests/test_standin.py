"""What CUDA refuses and allows. With a GPU these check the lists, and without one the stand-in."""

import copy

import numpy as np
import pytest
import torch

from tests.reference import assert_close
from tests.standin import default_device, stand_in


class HostInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return gradient * torch.ones(3)


def by_default(function):
    with default_device("cuda"):
        return function()


def evaluate(expression):
    """g is on the device, and c on the host."""
    names = {"copy": copy, "np": np, "g": torch.rand(3).cuda(), "c": torch.rand(3)}
    return eval(expression, globals() | names)


REFUSED = [
    "g + c",
    "g @ c",
    "c * g[0]",
    "c[g > 0]",
    "c.sum().add_(g.sum())",
    "torch.cat([g, c])",
    "torch.stack([g[0], c[0]])",
    "g.index_select(0, torch.tensor([0]))",
    "g.index_put_((g > -1,), c)",
    "g.long() @ g.long()",
    "g.numpy()",
    "np.asarray(g)",
    "torch.tensor([1.0, 2, 3]) * g",
    "torch.from_numpy(np.ones(3)) * g",
    "torch.as_tensor(np.ones(3)) * g",
    "torch.nn.Linear(3, 3)(g)",
    "torch.linalg.solve(torch.eye(3), g)",
    "torch.randn(3, device='cuda', generator=torch.Generator())",
    "torch.randn(3, generator=torch.Generator('cuda'))",
    "HostInBackward.apply(g.requires_grad_()).sum().backward()",
    "by_default(lambda: torch.ones(3) + c)",
    "by_default(lambda: torch.randn(3, generator=torch.Generator()))",
]

ALLOWED = {
    "g * c[0]": "cuda",
    "g[c > 0]": "cuda",
    "g[[0, 1]]": "cuda",
    "g.view(3, 1).T": "cuda",
    "g.where(g > 0, 1)": "cuda",
    "g.index_put_((g > 0,), c[0])": "cuda",
    "torch.isclose(g, g)": "cuda",
    "c.to(g)": "cuda",
    "c.type_as(g)": "cuda",
    "g.to(torch.float64)": "cuda",
    "g.to(c)": "cpu",
    "g.copy_(c)": "cuda",
    "c.copy_(g)": "cpu",
    "g.new_tensor([1, 2, 3])": "cuda",
    "torch.zeros_like(g, device='cpu')": "cpu",
    "torch.eye(3, device=g.device) @ g": "cuda",
    "torch.as_tensor(g)": "cuda",
    "torch.as_tensor(np.ones(3), device='cuda')": "cuda",
    "torch.from_numpy(g.cpu().numpy())": "cpu",
    "torch.from_numpy(g.numpy(force=True))": "cpu",
    "torch.nn.Linear(3, 3).to(g)(g)": "cuda",
    "copy.deepcopy(torch.nn.Linear(3, 3).cuda())(g)": "cuda",
    "torch.randn(3, device='cuda', generator=torch.Generator('cuda').manual_seed(1))": "cuda",
    "torch.autograd.grad(c.requires_grad_().to(g)[1:].sum(), c)[0]": "cpu",
    "torch.autograd.grad(g.requires_grad_().cpu()[1:].sum(), g)[0]": "cuda",
    "by_default(lambda: torch.ones(3) + g)": "cuda",
    "by_default(lambda: torch.as_tensor(c))": "cuda",
    "by_default(lambda: torch.ones(3, device='cpu'))": "cpu",
    "by_default(lambda: torch.from_numpy(np.ones(3)))": "cpu",
    "by_default(lambda: c.new_ones(3))": "cpu",
}


@pytest.mark.parametrize("expression", REFUSED)
def test_the_device_refuses(cuda, expression):
    with pytest.raises((RuntimeError, TypeError), match=r"device|generator|not implemented"):
        evaluate(expression)


@pytest.mark.parametrize("expression", ALLOWED)
def test_the_device_allows(cuda, expression):
    assert evaluate(expression).device.type == ALLOWED[expression]


def test_complex_algebra_is_right(cuda):
    matrix = torch.randn(3, 2, dtype=torch.complex128).cuda()
    assert_close((torch.linalg.pinv(matrix) @ matrix).cpu(), torch.eye(2))


def test_the_stand_in_leaves_nothing_behind():
    before = torch.Generator, torch.from_numpy, torch.Tensor.backward
    with stand_in():
        tensor = torch.ones(3).cuda()
    assert (torch.Generator, torch.from_numpy, torch.Tensor.backward) == before
    assert (tensor + torch.ones(3)).is_cpu
