"""Whole fits on SARCOS, beside GPyTorch and BoTorch.

python -m experiments.benchmarks.fits --data DIR [--only TEXT]

The rows are a seeded split of the published test file. Everything in a fit is timed, scaling
included. The peers' outputs are standardised and their inputs scaled, which opgp does itself.
"""

import math
import time
from contextlib import suppress
from pathlib import Path

import gpytorch
import numpy as np
import pandas as pd
import torch
from gpytorch.kernels import MaternKernel, MultitaskKernel

import opgp

from .harness import arguments, measure, show
from .problems import WidePeer

CAP = 60
"""Seconds after which a BoTorch fit is stopped."""


def split(folder, n, device):
    table = pd.read_csv(Path(folder) / "sarcos" / "sarcos_test.csv").to_numpy()
    table = torch.as_tensor(np.random.default_rng(0).permutation(table), device=device)
    return table[:n, :21], table[:n, 21:], table[-500:, :21], table[-500:, 21:]


def smse(mean, truth):
    return ((mean - truth).square().mean(0) / truth.var(0)).mean().item()


def ours(folder, n, device, search):
    x, y, new, truth = split(folder, n, device)

    def job():
        model = opgp.fit(x, y, kernel=None if search else MaternKernel(2.5, ard_num_dims=21))
        return {"steps": model.search.steps, "test SMSE": smse(model.predict(new).mean, truth)}

    return job


def peer(folder, n, device):
    """MultitaskKernel under torch's L-BFGS, with at most 100 iterations."""
    x, y, new, truth = split(folder, n, device)

    def job():
        torch.manual_seed(0)
        inputs, targets = (x - x.mean(0)) / x.std(0), (y - y.mean(0)) / y.std(0)
        base = MaternKernel(2.5, ard_num_dims=21)
        base.lengthscale = math.sqrt(21)
        likelihood = gpytorch.likelihoods.MultitaskGaussianLikelihood(7)
        model = WidePeer(inputs, targets, likelihood, MultitaskKernel(base, 7, rank=7)).to(x)
        mll = gpytorch.mlls.ExactMarginalLogLikelihood(likelihood, model)
        optimiser = torch.optim.LBFGS(
            model.parameters(), max_iter=100, tolerance_change=1e-6, line_search_fn="strong_wolfe"
        )
        steps = 0

        def closure():
            nonlocal steps
            steps += 1
            optimiser.zero_grad()
            loss = -mll(model(inputs), targets)
            loss.backward()
            return loss

        optimiser.step(closure)
        with torch.no_grad(), gpytorch.settings.skip_posterior_variances():
            mean = model.eval()((new - x.mean(0)) / x.std(0)).mean
        return {"steps": steps, "test SMSE": smse(mean * y.std(0) + y.mean(0), truth)}

    return job


def botorch_peer(folder, n, device, name):
    from botorch.models import KroneckerMultiTaskGP, MultiTaskGP
    from botorch.models.latent_kronecker_gp import LatentKroneckerGP
    from botorch.models.transforms import Standardize
    from botorch.optim.fit import fit_gpytorch_mll_scipy

    x, y, new, truth = split(folder, n, device)
    low, width = x.amin(0), x.amax(0) - x.amin(0)
    x, new, targets = (x - low) / width, (new - low) / width, (y - y.mean(0)) / y.std(0)
    tasks = torch.arange(7).to(x)

    def job():
        torch.manual_seed(0)
        context = gpytorch.settings.debug(False)
        if name == "KroneckerMultiTaskGP":
            model = KroneckerMultiTaskGP(x, targets, outcome_transform=Standardize(7))
        elif name == "MultiTaskGP":
            long = torch.column_stack([x.repeat_interleave(7, 0), tasks.repeat(n)])
            model = MultiTaskGP(long, targets.reshape(-1, 1), task_feature=-1)
        else:
            model = LatentKroneckerGP(x, tasks[:, None], targets)
            context = model.use_iterative_methods()
        mll = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
        started, result = time.perf_counter(), {"test SMSE": math.nan}
        with context, suppress(RuntimeError):
            steps = fit_gpytorch_mll_scipy(mll, timeout_sec=CAP).step
            result = {**result, "steps": steps, "stopped": time.perf_counter() - started > CAP}
            with torch.no_grad():
                posterior = model.eval().posterior(new)
                sampled = name == "LatentKroneckerGP"  # it offers draws only
                mean = posterior.rsample(torch.Size([64])).mean(0) if sampled else posterior.mean
            result["test SMSE"] = smse(mean * y.std(0) + y.mean(0), truth)
        return result

    return job


def main():
    options = arguments(__doc__, data=True)
    for title, n in {
        "fit, n=500": 500,
        "fit, n=2000": 2000,
        "fit, other: n=170": 170,
        "BoTorch": 500,
    }.items():
        if options.only not in title:
            continue
        given = options.data, n, options.device
        contenders = {"opgp, one Matérn-5/2 term": (ours, *given, False)}
        if title == "BoTorch":
            contenders["opgp, default search"] = (ours, *given, True)
            for name in ("KroneckerMultiTaskGP", "MultiTaskGP", "LatentKroneckerGP"):
                contenders[name] = (botorch_peer, *given, name)
        else:
            contenders["GPyTorch"] = (peer, *given)
        measured = {label: measure(*job) for label, job in contenders.items()}
        show(f"SARCOS, {title}", {label: (m, m.result) for label, m in measured.items()})


if __name__ == "__main__":
    main()
