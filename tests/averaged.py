"""A model whose average is made by hand, and the dense twin of that mixture."""

from typing import NamedTuple

import torch

import opgp
from opgp import kernels
from opgp.kernels.means import Mean
from opgp.models.aside import Aside
from opgp.models.average import Average, Parts
from tests.catalogue import learned, normal, points, separable
from tests.reference import Dense

OUTLIER, COPY, ORIGINAL = (3, 1), 7, 2
D = 2


def mixture(weights, laws):
    """The mean and the covariance of a mixture of laws, each a mean and a covariance."""
    mean = sum(w * own for w, (own, _) in zip(weights, laws, strict=True))
    second = sum(
        w * (covariance + torch.outer(own.flatten(), own.flatten().conj()).view(covariance.shape))
        for w, (own, covariance) in zip(weights, laws, strict=True)
    )
    return mean, second - torch.outer(mean.flatten(), mean.flatten().conj()).view(second.shape)


def member(complex, varying):
    """Its parts; and its Gram matrix, mean and noise as functions of the points."""
    (kernel, gram), (noise, matrix) = separable(D, complex), learned(D, complex)
    constant, slope = 0.3 * normal(D, complex=complex), 0.0
    if varying:
        raw, slope = noise.raw_factor, 1.5
        noise = kernels.VaryingNoise(D, [1], [[0.0, 1.0]], complex=complex).double()
        noise.raw_factor, noise.raw_levels.data[0] = raw, slope / 3

    def blocks(x):
        return (8 * (slope * (x[:, 1] - 0.5) / 8).tanh()).exp()[:, None, None] * matrix()

    parts = Parts(kernel, Mean(constant), noise).requires_grad_(False).eval()
    return parts, (gram, lambda x: constant.expand(len(x), D), blocks)


class Case(NamedTuple):
    """`y` is on the modelled scale, with gaps where values are set aside."""

    model: opgp.ExactModel
    weights: torch.Tensor
    twins: list
    x: torch.Tensor
    y: torch.Tensor

    def dense(self, x=None, y=None, **options):
        x, y = (self.x, self.y) if x is None else (torch.cat([self.x, x]), torch.cat([self.y, y]))
        return [
            Dense(gram, x, y, mean=mean, noise_covariance=blocks(x), **options)
            for gram, mean, blocks in self.twins
        ]

    def noise(self, x):
        """(m, d, m, d)."""
        blocks = sum(w * twin[2](x) for w, twin in zip(self.weights, self.twins, strict=True))
        return torch.block_diag(*blocks).view(len(x), D, len(x), D)

    def predict(self, x):
        return mixture(self.weights, [dense.predict(x) for dense in self.dense()])


def averaged(complex=False, *, count=3, aside=False, log=False):
    """Twelve rows with one gap. The first member has noise that varies, and is the best model."""
    x, y, marks = points(12), normal(12, D, complex=complex), None
    y[5, 0] = torch.nan
    if aside:
        x[COPY], y[COPY], y[OUTLIER] = x[ORIGINAL], y[ORIGINAL], 30
        marks = Aside(torch.zeros(12, D, dtype=torch.bool), torch.arange(12))
        marks.outliers[OUTLIER], marks.originals[COPY] = True, ORIGINAL
    state = torch.get_rng_state()
    best = member(complex, True)[0].requires_grad_()
    torch.set_rng_state(state)
    members, twins = zip(*(member(complex, i == 0) for i in range(count)), strict=True)
    model = opgp.ExactModel(
        opgp.Observations(x, y.exp() if log else y),
        best.kernel,
        mean=best.mean,
        likelihood=opgp.GaussianNoise(best.noise),
        transform="log" if log else None,
    )
    model.set_aside(marks)
    if aside:
        y[COPY] = y[OUTLIER] = torch.nan
    weights = torch.arange(count, 0, -1).double() / sum(range(count + 1))
    case = Case(model, weights, list(twins), x, y)
    densities = [dense.log_prob().item() for dense in case.dense()]
    average = Average(list(members), weights.tolist(), densities, int((~y.isnan()).sum()))
    model.mark_fitted(None, [], average if count > 1 else None)
    return case
