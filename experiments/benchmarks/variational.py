"""An epoch of minibatches, beside GPyTorch's LMC: python -m experiments.benchmarks.variational.

The contenders learn the places of their inducing points, and take the same batches with the same
likelihood, objective and optimiser. All but the last have M · d inducing values. The density is the
mean over held-out values, each on its own, after `EPOCHS` epochs; the noise alone would give 0.19.

The data are drawn from a separable kernel. On two columns M points are enough. On four they are too
few, and LMC gains by giving each latent process its own points and lengthscales.
"""

import math

import gpytorch
import torch
from gpytorch import variational
from gpytorch.kernels import MaternKernel

import opgp

from .harness import arguments, measure, show

ROWS, HELD_OUT, OUTPUTS, EPOCHS = 50_000, 5_000, 8, 30


class Coregionalized(gpytorch.models.ApproximateGP):
    """A latent process for each output. If `shared`, they have one kernel and one set of points."""

    def __init__(self, z, shared):
        latents = torch.Size([OUTPUTS])
        values = variational.CholeskyVariationalDistribution(len(z), batch_shape=latents)
        points = z if shared else z.repeat(OUTPUTS, 1, 1)
        inner = variational.VariationalStrategy(self, points, values)
        super().__init__(variational.LMCVariationalStrategy(inner, OUTPUTS, OUTPUTS))
        self.kernel = MaternKernel(
            ard_num_dims=z.shape[1], batch_shape=torch.Size() if shared else latents
        )
        with torch.no_grad():  # the start of opgp.Covariance; GPyTorch's random one trains slower
            self.variational_strategy.lmc_coefficients.copy_(torch.eye(OUTPUTS))

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(x.new_zeros(x.shape[:-1]), self.kernel(x))


def ours(z):
    kernel = opgp.kernels.Separable(MaternKernel(ard_num_dims=z.shape[1]), opgp.Covariance(OUTPUTS))
    return opgp.VariationalModel(kernel, z)


CONTENDERS = {
    "opgp": lambda x, count: ours(x[:count]),
    "LMC": lambda x, count: Coregionalized(x[:count], shared=False),
    "LMC, shared points": lambda x, count: Coregionalized(x[:count], shared=True),
    "opgp, 2M points": lambda x, count: ours(x[: 2 * count]),
}


def data(columns, gaps):
    """Mixtures of smooth random functions of unit variance, with noise of deviation 0.2."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(shape, generator=generator)

    x = torch.rand(ROWS + HELD_OUT, columns, generator=generator)
    angles = x @ (2.5 * normal(columns, 200))
    latents = torch.cat([angles.cos(), angles.sin()], 1) @ normal(400, OUTPUTS) / math.sqrt(200)
    y = latents @ normal(OUTPUTS, OUTPUTS) / math.sqrt(OUTPUTS) + 0.2 * normal(len(x), OUTPUTS)
    y[:ROWS][torch.rand(ROWS, OUTPUTS, generator=generator) < gaps] = torch.nan
    return x, y


def epoch(name, columns, count, size, gaps, device):
    """Trains for `EPOCHS` epochs. The job is one more, and returns the density found before it."""
    x, y = (part.to(device) for part in data(columns, gaps))
    model = CONTENDERS[name](x.cpu(), count)
    likelihood = gpytorch.likelihoods.MultitaskGaussianLikelihood(OUTPUTS)
    elbo = gpytorch.mlls.VariationalELBO(likelihood, model, ROWS).to(device)
    optimiser, order = torch.optim.Adam(elbo.parameters()), torch.Generator().manual_seed(1)

    def train():
        with gpytorch.settings.observation_nan_policy("fill" if gaps else "ignore"):
            for rows in torch.randperm(ROWS, generator=order).to(device).split(size):
                optimiser.zero_grad()
                elbo(model(x[rows]), y[rows]).neg().backward()
                optimiser.step()

    for done in range(EPOCHS):
        optimiser.param_groups[0]["lr"] = 0.015 * (1 + math.cos(math.pi * done / EPOCHS))
        train()
    with torch.no_grad():
        pieces = zip(x[ROWS:].split(500), y[ROWS:].split(500), strict=True)
        elbo.eval()
        total = sum(likelihood.log_marginal(b, model(a)).sum().item() for a, b in pieces)
        elbo.train()
    return lambda: train() or total / (HELD_OUT * OUTPUTS)


def main():
    options = arguments(__doc__)
    for row in (2, 64, 512, 0), (2, 64, 512, 0.3), (2, 128, 1024, 0), (4, 128, 1024, 0):
        title = "p={}, M={}, batches of {}, {:.0%} gaps".format(*row)
        if options.only in (title := f"n={ROWS}, d={OUTPUTS}, {title}"):
            found = {name: measure(epoch, name, *row, options.device) for name in CONTENDERS}
            show(
                title, {name: (m, {"log density": f"{m.result:.4f}"}) for name, m in found.items()}
            )


if __name__ == "__main__":
    main()
