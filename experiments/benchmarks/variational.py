"""An epoch of minibatches, beside GPyTorch's LMC: python -m experiments.benchmarks.variational.

Every contender has as many inducing values, learns their places, and takes the same batches with
the same likelihood, objective and optimiser. The density is that of held-out values, each on its
own, after `EPOCHS` epochs. The data are drawn from a separable kernel.
"""

import math

import gpytorch
import torch
from gpytorch import variational
from gpytorch.kernels import MaternKernel

import opgp

from .harness import arguments, measure, show

ROWS, HELD_OUT, COLUMNS, OUTPUTS, EPOCHS = 50_000, 5_000, 4, 8, 10


class Coregionalized(gpytorch.models.ApproximateGP):
    """A latent process for each output. If `shared`, they have one kernel and one set of points."""

    def __init__(self, z, shared):
        latents = torch.Size([OUTPUTS])
        values = variational.CholeskyVariationalDistribution(len(z), batch_shape=latents)
        points = z if shared else z.repeat(OUTPUTS, 1, 1)
        inner = variational.VariationalStrategy(self, points, values)
        super().__init__(variational.LMCVariationalStrategy(inner, OUTPUTS, OUTPUTS))
        self.kernel = MaternKernel(
            ard_num_dims=COLUMNS, batch_shape=torch.Size() if shared else latents
        )
        with torch.no_grad():  # the start of opgp.Covariance; GPyTorch's random one trains slower
            self.variational_strategy.lmc_coefficients.copy_(torch.eye(OUTPUTS))

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(x.new_zeros(x.shape[:-1]), self.kernel(x))


def ours(z, **options):
    kernel = opgp.kernels.Separable(MaternKernel(ard_num_dims=COLUMNS), opgp.Covariance(OUTPUTS))
    return opgp.VariationalModel(kernel, z, **options)


CONTENDERS = {
    "opgp": ours,
    "LMC": lambda z: Coregionalized(z, shared=False),
    "LMC, one kernel": lambda z: Coregionalized(z, shared=True),
}


def data(gaps):
    """Mixtures of smooth random functions of unit variance, with noise of deviation 0.2."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(shape, generator=generator)

    x = torch.rand(ROWS + HELD_OUT, COLUMNS, generator=generator)
    angles = x @ (2.5 * normal(COLUMNS, 200))
    latents = torch.cat([angles.cos(), angles.sin()], 1) @ normal(400, OUTPUTS) / math.sqrt(200)
    y = latents @ normal(OUTPUTS, OUTPUTS) / math.sqrt(OUTPUTS) + 0.2 * normal(len(x), OUTPUTS)
    y[:ROWS][torch.rand(ROWS, OUTPUTS, generator=generator) < gaps] = torch.nan
    return x, y


def epoch(name, count, size, gaps, device):
    """Trains for `EPOCHS` epochs. The job is one more, and returns the density found before it."""
    x, y = (part.to(device) for part in data(gaps))
    model = CONTENDERS[name](x[:count].cpu())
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
    for count, size, gaps in (64, 512, 0), (128, 1024, 0), (128, 1024, 0.3), (256, 1024, 0):
        title = f"n={ROWS}, d={OUTPUTS}, M={count}, batches of {size}, {gaps:.0%} gaps"
        if options.only in title:
            found = {
                name: measure(epoch, name, count, size, gaps, options.device) for name in CONTENDERS
            }
            show(
                title, {name: (m, {"log density": f"{m.result:.4f}"}) for name, m in found.items()}
            )


if __name__ == "__main__":
    main()
