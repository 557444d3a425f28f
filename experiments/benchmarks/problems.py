"""One model, written for opgp, for GPyTorch and as dense algebra, with the same parameters."""

import math
from dataclasses import dataclass

import gpytorch
import torch
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.kernels import IndexKernel, LCMKernel, MaternKernel, MultitaskKernel

import opgp

P = 4


@dataclass(frozen=True)
class Problem:
    """Matérn-5/2 terms with a lengthscale per input, and a noise variance per output.

    Diagonal noise is the peer's fastest case. opgp learns a full noise covariance regardless.
    """

    n: int
    d: int
    missing: float = 0.0
    terms: int = 1
    device: str = "cpu"
    full_noise: bool = False  # whether the peer learns a full noise covariance too
    spread: float = 0.0  # of the logarithm of each row's noise level, in `known` and `dense_step`

    def _random(self, seed, *shape, kind=torch.rand):
        generator = torch.Generator().manual_seed(seed)
        return kind(shape, generator=generator, dtype=torch.float64).to(self.device)

    def points(self, count=None):
        return self._random(0, self.n, P) if count is None else self._random(1, count, P)

    def targets(self):
        x = self.points()
        y = (x @ (3 * self._random(2, x.shape[1], self.d, kind=torch.randn))).sin()
        y = y + 0.3 * self._random(3, self.n, self.d, kind=torch.randn)
        return y.masked_fill(self._random(4, self.n, self.d) < self.missing, torch.nan)

    def base(self, term):
        kernel = MaternKernel(2.5, ard_num_dims=P).to(self.device, torch.float64)
        kernel.lengthscale = (0.4 + 0.4 * self._random(10 + term, 1, P)) / (1 + term)
        return kernel

    def root(self, term):
        return self._random(20 + term, self.d, self.d, kind=torch.randn) / self.d**0.5

    def coupling(self, term):
        return self.root(term) @ self.root(term).T + 0.1 * torch.eye(self.d).double().to(
            self.device
        )

    def noise(self):
        return 0.05 + 0.1 * self._random(5, self.d)

    def levels(self):
        return (self.spread * self._random(6, self.n, kind=torch.randn)).exp()

    def known(self):
        """The data with their noise given, not learned."""
        noise = self.levels().outer(self.noise())
        return opgp.Observations(self.points(), self.targets(), noise=noise)

    def ours(self):
        def covariance(matrix):
            module = opgp.Covariance(self.d).to(matrix)
            module.matrix = matrix
            return module

        kernel = sum(
            opgp.kernels.Separable(self.base(t), covariance(self.coupling(t)))
            for t in range(self.terms)
        )
        noise = opgp.GaussianNoise(covariance(self.noise().diag()))
        data = opgp.Observations(self.points(), self.targets())
        return opgp.ExactModel(data, kernel, likelihood=noise)

    def _set_coupling(self, index_kernel, term):
        index_kernel.covar_factor.data = self.root(term)
        index_kernel.var = torch.full_like(self.noise(), 0.1)

    def peer(self):
        """MultitaskKernel or LCMKernel on complete data; IndexKernel if there are gaps."""
        x, y = self.points(), self.targets()
        if self.missing:
            rows, outputs = (~y.isnan()).nonzero().T
            noise = gpytorch.likelihoods.FixedNoiseGaussianLikelihood(self.noise()[outputs])
            tasks = IndexKernel(self.d, rank=self.d).to(x)
            self._set_coupling(tasks, 0)
            return LongPeer(
                (x[rows], outputs[:, None]), y[rows, outputs], noise, self.base(0), tasks
            )
        bases = [self.base(t) for t in range(self.terms)]
        if self.terms == 1:
            parts = [kernel := MultitaskKernel(bases[0], self.d, rank=self.d).to(x)]
        else:
            parts = (kernel := LCMKernel(bases, self.d, rank=self.d).to(x)).covar_module_list
        for term, part in enumerate(parts):
            self._set_coupling(part.task_covar_module, term)
        noise = gpytorch.likelihoods.MultitaskGaussianLikelihood(self.d, has_global_noise=False)
        noise.to(x).task_noises = self.noise()
        if self.full_noise:
            noise = type(noise)(self.d, rank=self.d, has_global_noise=False).to(x)
            noise.task_noise_covar_factor.data = self.noise().sqrt().diag()
        return WidePeer(x, y, noise, kernel)

    def scalar_gram(self, base, x1, x2):
        squares = ((x1[:, None] - x2) / base.lengthscale).square().sum(-1)
        r = (5 * squares.clamp_min(1e-300)).sqrt()
        return (1 + r + r**2 / 3) * (-r).exp()

    def dense_step(self):
        """The log density, and its gradient in the first raw lengthscales, by plain algebra.

        Complete data of one term are first split into d dense systems, or they would not fit.
        """
        x, y, bases = self.points(), self.targets(), [self.base(t) for t in range(self.terms)]
        grams = [self.scalar_gram(base, x, x) for base in bases]
        if self.missing or self.terms > 1:
            rows, outputs = (~y.isnan()).nonzero().T
            parts = (
                k[rows][:, rows] * self.coupling(t)[outputs][:, outputs]
                for t, k in enumerate(grams)
            )
            noise = self.levels()[rows] * self.noise()[outputs]
            systems, total = [(sum(parts) + noise.diag(), y[rows, outputs])], 0
        else:
            scales, rotation, unit = self._whitened()
            systems = (
                (s * grams[0] + unit, column)
                for s, column in zip(scales, (y @ rotation).T, strict=True)
            )
            total = -self.n / 2 * self.noise().log().sum().item()
        for matrix, values in systems:
            quadratic = values @ torch.linalg.solve(matrix, values)
            part = -(quadratic + matrix.logdet() + len(values) * math.log(2 * math.pi)) / 2
            part.backward(retain_graph=True)
            total += part.item()
        return total, bases[0].raw_lengthscale.grad.cpu()

    def _whitened(self):
        whiten = self.noise().rsqrt()
        scales, vectors = torch.linalg.eigh(whiten[:, None] * self.coupling(0) * whiten)
        return scales, whiten[:, None] * vectors, self.levels().diag()

    @torch.no_grad()
    def dense_prediction(self, count):
        x, new, base, coupling = self.points(), self.points(count), self.base(0), self.coupling(0)
        matrix = torch.kron(self.scalar_gram(base, x, x), coupling)
        factor = torch.linalg.cholesky(matrix + self.noise().repeat(self.n).diag())
        cross = torch.kron(self.scalar_gram(base, x, new), coupling)
        half = torch.linalg.solve_triangular(factor, cross, upper=False)
        mean = cross.T @ torch.cholesky_solve(self.targets().view(-1, 1), factor)
        variance = coupling.diag() - half.square().sum(0).view(count, self.d)
        return mean.view(count, self.d).cpu(), variance.cpu()


class WidePeer(gpytorch.models.ExactGP):
    def __init__(self, x, y, likelihood, kernel, mean=None):
        super().__init__(x, y, likelihood)
        self.kernel, self.d = kernel, y.shape[1]
        self.mean = mean

    def forward(self, x):
        mean = x.new_zeros(len(x), self.d) if self.mean is None else self.mean(x)
        return MultitaskMultivariateNormal(mean, self.kernel(x))


class LongPeer(gpytorch.models.ExactGP):
    def __init__(self, inputs, y, likelihood, base, tasks):
        super().__init__(inputs, y, likelihood)
        self.kernel, self.tasks = base, tasks

    def forward(self, x, outputs):
        return MultivariateNormal(x.new_zeros(len(x)), self.kernel(x).mul(self.tasks(outputs)))
