"""The test base classes that linear_operator ships."""

import unittest

import torch
from linear_operator.test import linear_operator_test_case as shipped

from opgp.linalg.terms import DenseTerm, FactoredTerm, SeparableTerm
from opgp.operators import BlockOperator


def positive(*shape):
    root = torch.randn(*shape, shape[-1]) / shape[-1] ** 0.5
    return (root @ root.mT + torch.eye(shape[-1])).requires_grad_()


def dense(operator):
    parts = []
    for term in operator.terms:
        if isinstance(term, SeparableTerm):
            parts.append(torch.einsum("...nm,...ab->...namb", term.kernel, term.coupling))
        elif isinstance(term, FactoredTerm):
            parts.append(torch.einsum("...nar,...mbr->...namb", term.left, term.right))
        else:
            parts.append(term.values)
    if operator.noise is not None:
        n = operator.block_shape[0]
        noise = operator.noise.expand(*operator.batch_shape, n, -1, -1)
        parts.append(torch.einsum("nm,...nab->...namb", torch.eye(n), noise))
    return sum(parts).reshape(operator.shape)


class Exact(shipped.LinearOperatorTestCase):
    seed = 0
    should_test_sample = True
    should_call_cg = should_call_lanczos = should_call_lanczos_diagonalization = False
    batch = ()

    def evaluate_linear_op(self, linear_op):
        return dense(linear_op)

    def separable(self):
        return SeparableTerm(positive(*self.batch, 3) / 2, positive(*self.batch, 2) / 2)


class TestSeparable(Exact, unittest.TestCase):
    def create_linear_op(self):
        return BlockOperator.of([self.separable()])


class TestNoisySeparable(Exact, unittest.TestCase):
    def create_linear_op(self):
        return BlockOperator.of([self.separable()], positive(*self.batch, 1, 2) / 4)


class TestBatch(TestNoisySeparable):
    batch = (2,)


class TestMultiBatch(TestNoisySeparable):
    batch = (2, 3)


class TestSum(Exact, unittest.TestCase):
    def create_linear_op(self):
        unstructured = DenseTerm(positive(6).view(3, 2, 3, 2) / 4)
        return BlockOperator.of([self.separable(), unstructured], positive(3, 2) / 4)


class TestFactored(Exact, unittest.TestCase):
    def create_linear_op(self):
        side = torch.randn(3, 2, 2, requires_grad=True) / 2
        return BlockOperator.of([FactoredTerm(side, side)], positive(1, 2) / 2)


class TestRectangular(shipped.RectangularLinearOperatorTestCase, unittest.TestCase):
    seed = 0

    def create_linear_op(self):
        factored = FactoredTerm(torch.randn(3, 2, 2), torch.randn(4, 3, 2))
        return BlockOperator.of([SeparableTerm(torch.randn(3, 4), torch.randn(2, 3)), factored])

    def evaluate_linear_op(self, linear_op):
        return dense(linear_op)
