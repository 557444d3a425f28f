"""Each interface that users call, beside its peer: python -m experiments.benchmarks.interfaces."""

import compileall
import subprocess
import sys

import numpy as np
import pandas as pd
import torch
from gpytorch.kernels import MaternKernel, RBFKernel

import opgp

from .harness import arguments, measure, show
from .problems import Problem


def acquisition(problem, name, which):
    """One step of `optimize_acqf`: the value and gradient at ten restarts of two points each."""
    from botorch import models
    from botorch.acquisition.logei import qLogNoisyExpectedImprovement
    from botorch.acquisition.multi_objective.logei import qLogNoisyExpectedHypervolumeImprovement
    from botorch.acquisition.objective import LinearMCObjective

    from opgp.botorch import Model

    x, y, d = problem.points(), problem.targets(), problem.d
    if which in ("opgp", "no model"):
        model = Model(problem.ours())
    elif which == "KroneckerMultiTaskGP":
        model = models.KroneckerMultiTaskGP(x, y)
    else:
        tasks = torch.arange(d).repeat(len(x))[:, None]
        model = models.MultiTaskGP(
            torch.cat([x.repeat_interleave(d, 0), tasks], 1), y.view(-1, 1), -1
        )
    baseline, options = x[y.sum(1).argsort()[-15:]], {"prune_baseline": False}
    if name == "qLogNEI":
        objective = LinearMCObjective(torch.ones(d).double())
        function = qLogNoisyExpectedImprovement(model, baseline, objective=objective, **options)
    else:
        function = qLogNoisyExpectedHypervolumeImprovement(model, [-1.0] * d, baseline, **options)
    new = problem.points(20).view(10, 2, -1).requires_grad_()
    if which != "no model":
        return lambda: torch.autograd.grad(function(new).sum(), new) and None
    # What remains of the step if the draws cost nothing.
    function(new)
    draws = function._get_f_X_samples(
        model.posterior(torch.cat([baseline.expand(10, -1, -1), new], 1)), 2
    )
    draws = draws.detach().requires_grad_()
    return lambda: (
        torch.autograd.grad(function._compute_log_qehvi(draws, new).sum(), draws) and None
    )


def regressor(problem, kind, ours):
    """Fits, and predicts 500 points with deviations if it has any. It returns the test error."""
    from sklearn import gaussian_process, kernel_ridge

    from opgp import sklearn as adapters

    whole = Problem(problem.n + 500, problem.d)
    (x, new), (y, truth) = (
        np.split(v.numpy(), [problem.n]) for v in (whole.points(), whole.targets())
    )
    if kind == "ridge":
        base = RBFKernel().double()
        base.lengthscale = 0.5
        estimator = (
            adapters.RidgeRegressor(base, alpha=0.1, fit_intercept=False)
            if ours
            else kernel_ridge.KernelRidge(0.1, kernel="rbf", gamma=2)
        )
        return lambda: np.sqrt(np.mean((estimator.fit(x, y).predict(new) - truth) ** 2))
    parts = gaussian_process.kernels
    theirs = parts.ConstantKernel() * parts.Matern(np.ones(4), nu=2.5) + parts.WhiteKernel()
    estimator = (
        adapters.GaussianProcessRegressor(MaternKernel(ard_num_dims=4))
        if ours
        else gaussian_process.GaussianProcessRegressor(theirs, normalize_y=True)
    )
    truth = truth.squeeze()  # as both predict one output
    return lambda: np.sqrt(np.mean((estimator.fit(x, y).predict(new, True)[0] - truth) ** 2))


def tables(problem, framed):
    x, y = problem.points().numpy(), problem.targets().numpy()
    x, y = (pd.DataFrame(x), pd.DataFrame(y)) if framed else (x, y)
    return lambda: opgp.fit(x, y, kernel=MaternKernel()).predict(x).variance.mean().item()


def import_cost():
    compileall.compile_dir(opgp.__path__[0], quiet=1)  # as pip does
    script = "import time, gpytorch; t = time.time(); import opgp; print(time.time() - t)"
    return np.median(
        [float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(5)]
    )


def main():
    only = arguments(__doc__).only
    if only in "import":
        print(f"import opgp after gpytorch: {import_cost():.3f} s")
    for name, n, d in (
        ("qLogNEI", 40, 3),
        ("qLogNEI", 330, 5),
        ("qLogNEHVI", 40, 2),
        ("qLogNEHVI", 330, 2),
    ):
        if only in (title := f"BoTorch, {name}, n={n}, d={d}"):
            models = ["opgp", "MultiTaskGP", "KroneckerMultiTaskGP"][: 2 if d * n > 1000 else 3]
            models += ["no model"] * (name == "qLogNEHVI")
            show(
                title,
                {m: (measure(acquisition, Problem(n, d), name, m, budget=1), {}) for m in models},
            )
    for kind, n, d in ("GP", 60, 1), ("GP", 900, 3), ("ridge", 60, 1), ("ridge", 3300, 3):
        if only in (title := f"scikit-learn, {kind}, n={n}, d={d}"):
            found = {
                k: measure(regressor, Problem(n, d), kind, k == "opgp", budget=1)
                for k in ("opgp", "scikit-learn")
            }
            show(title, {name: (m, {"test RMSE": m.result}) for name, m in found.items()})
    if only in (title := "DataFrames, n=90, d=6"):
        show(
            title,
            {
                k: (measure(tables, Problem(90, 6), k != "arrays", budget=1), {})
                for k in ("arrays", "DataFrames")
            },
        )


if __name__ == "__main__":
    main()
