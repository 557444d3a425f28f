"""A density with its gradient, and a prediction, beside GPyTorch.

python -m experiments.benchmarks.steps [--only TEXT] [--device cuda]
"""

from dataclasses import replace

import gpytorch
import torch

from .harness import arguments, measure, relative_error, show
from .problems import Problem

STEPS = {
    "complete, n=100, d=4": {"n": 100, "d": 4},
    "complete, n=2000, d=2": {"n": 2000, "d": 2},
    "complete, n=2000, d=8": {"n": 2000, "d": 8},
    "complete, n=500, d=200": {"n": 500, "d": 200},
    "10% missing, n=600, d=8": {"n": 600, "d": 8, "missing": 0.1},
    "40% missing, n=600, d=8": {"n": 600, "d": 8, "missing": 0.4},
    "two terms, 4000 values": {"n": 1000, "d": 4, "terms": 2},
    # Sizes that no constant was tuned on.
    "other: complete, n=30, d=3": {"n": 30, "d": 3},
    "other: complete, n=730, d=17": {"n": 730, "d": 17},
    "other: complete, n=3100, d=5": {"n": 3100, "d": 5},
    "other: 20% missing, n=270, d=13": {"n": 270, "d": 13, "missing": 0.2},
}
STEP_ERRORS = "density error", "gradient error"
GPU_STEPS = {
    "complete, n=10000, d=2": {"n": 10_000, "d": 2},
    "complete, n=10000, d=16": {"n": 10_000, "d": 16},
}


def loop_step(problem, ours, exact=True):
    """One pass of the usual GPyTorch training loop."""
    model = problem.ours() if ours else problem.peer()
    mll = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    lengthscale = next(p for name, p in model.named_parameters() if "lengthscale" in name)
    y = model.train_targets.clone()
    # The Kronecker path is exact as it is. Anything else needs Cholesky to be.
    dense = exact and (problem.missing or problem.terms > 1)

    def step():
        model.zero_grad()
        with gpytorch.settings.max_cholesky_size(10**9 if dense else 800):
            density = mll(model(*model.train_inputs), y) * y.numel()
            density.backward()
        return density.item(), lengthscale.grad.cpu()

    return step


def process_step(problem, solver=None, known_noise=False):
    model = problem.ours()
    prior, data, lengthscale = model.prior, model.process.data, next(model.kernel.parameters())
    data = problem.known() if known_noise else data

    def step():
        model.zero_grad()
        density = prior.log_prob(data, solver=solver)
        density.backward()
        return density.item(), lengthscale.grad.cpu()

    return step


def prediction(problem, ours, count):
    new = problem.points(count)

    def job():
        model = (problem.ours() if ours else problem.peer()).eval()
        with torch.no_grad():
            law = model.predict(new) if ours else model(new)
            return law.mean.cpu(), law.variance.cpu()

    return job


def compare(title, contenders, truth, names):
    rows = {}
    for label, job in contenders.items():
        measured = measure(*job)
        errors = map(relative_error, measured.result, truth) if truth else []
        rows[label] = measured, dict(zip(names, errors, strict=False))
    show(title, rows)


def compare_problems(title, problems, *options, dense=True):
    """One step on each problem, with errors against its own dense answer."""
    rows = {}
    for label, problem in problems.items():
        measured = measure(process_step, problem, *options)
        errors = map(relative_error, measured.result, problem.dense_step() if dense else ())
        rows[label] = measured, dict(zip(STEP_ERRORS, errors, strict=False))
    show(title, rows)


def main():
    options = arguments(__doc__)
    for name, sizes in (STEPS if options.device == "cpu" else STEPS | GPU_STEPS).items():
        if options.only not in f"step {name}":
            continue
        problem = Problem(**sizes, device=options.device)
        contenders = {
            "opgp, training loop": (loop_step, problem, True),
            "opgp, log_prob": (process_step, problem),
            "GPyTorch, exact": (loop_step, problem, False),
        }
        if problem.missing or problem.terms > 1:
            contenders["GPyTorch, default"] = (loop_step, problem, False, False)
        else:
            full = replace(problem, full_noise=True)
            contenders["GPyTorch, full noise"] = (loop_step, full, False)
        compare(f"Step, {name}", contenders, problem.dense_step(), STEP_ERRORS)
    for n, d, missing in (1000, 8, 0), (400, 6, 0.1):
        if options.only in (title := f"step, noise levels, n={n}, d={d}, {missing:.0%} missing"):
            constant = Problem(n, d, missing, device=options.device)
            problems = {"constant": constant, "a level for each row": replace(constant, spread=1.0)}
            compare_problems(title, problems, None, True)
    for n, d, count in [(1000, 8, 500), (340, 3, 1700)]:
        if options.only in (title := f"predict {count} points from n={n}, d={d}"):
            problem = Problem(n, d, device=options.device)
            contenders = {
                "opgp": (prediction, problem, True, count),
                "GPyTorch": (prediction, problem, False, count),
            }
            truth = problem.dense_prediction(count)
            compare(f"Factor and {title}", contenders, truth, ["mean error", "variance error"])


if __name__ == "__main__":
    main()
