"""Draws, dilations, ridge paths and realizations.

python -m experiments.benchmarks.operators [--only TEXT] [--device cuda]
"""

import gpytorch
import torch

import opgp
from opgp import dilation, kernels

from .harness import arguments, measure, show
from .problems import Problem


def draws(problem, ours, m, posterior):
    """100 exact draws, the factorization included."""
    new = problem.points(m)
    prior = problem.ours().prior if ours else problem.peer()

    @torch.no_grad()
    def job():
        if ours:
            return (problem.ours().process if posterior else prior).sample(new, 100).var().item()
        with gpytorch.settings.max_cholesky_size(10**9):
            law = problem.peer().eval()(new) if posterior else prior.forward(new)
            law = type(law)(
                law.mean, law.lazy_covariance_matrix.evaluate_kernel()
            )  # keeps Kronecker
            return law.sample(torch.Size([100])).var().item()

    return job


def separable(problem, task):
    kernel, x = problem.ours().kernel, problem.points()
    data = opgp.Observations(x, problem.targets())
    larger = kernels.Separable(problem.base(0) + problem.base(1), 2 * problem.coupling(0))
    jobs = {
        "dilate, and 10 draws": lambda: dilation.dilate(kernel, x).sample(10),
        "10 prior draws": lambda: opgp.GaussianProcess(kernel).sample(x, 10),
        "10 posterior draws": lambda: problem.ours().process.sample(problem.points(problem.n), 10),
        "10 posterior paths": lambda: problem.ours().process.sample_paths(10, features=1000)(x),
        "ridge, and its predictions": lambda: opgp.ridge(kernel, data).predict(x),
        "Radon-Nikodym derivative": lambda: dilation.radon_nikodym(kernel, larger, x).eigenvalues,
    }
    return torch.no_grad()(lambda: jobs[task]().shape)


SEPARABLE_TASKS = (
    *("dilate, and 10 draws", "10 prior draws", "10 posterior draws", "10 posterior paths"),
    *("ridge, and its predictions", "Radon-Nikodym derivative"),
)


def path(problem, count):
    kernel, data = problem.ours().kernel, opgp.Observations(problem.points(), problem.targets())
    return lambda: opgp.ridge_path(kernel, data, torch.logspace(-3, 1, count)).best_penalty


def realization(problem, ours, dtype):
    first, second = problem.ours().kernel.kernels
    transform = torch.randn(problem.d, problem.d, dtype=dtype, device=problem.device)
    x, signed = (
        problem.points(),
        (first + second).congruence(transform) - second.congruence(transform.mH),
    )
    gram = signed.positive.gram(x).to_dense().detach()
    signed = signed.positive - (signed.negative + first)
    if ours:
        return lambda: dilation.realize(signed.congruence(transform), signed, transform, x).residual
    return lambda: torch.linalg.eigh(gram).eigenvalues.shape


def rows(device):
    def problem(n, d, **options):
        return Problem(n, d, device=device, **options)

    for n, d, m in [(1000, 8, 500), (90, 3, 40)]:
        for posterior in (True, False):
            title = f"100 {'posterior' if posterior else 'prior'} draws at {m} points, n={n}, d={d}"
            yield (
                title,
                {
                    name: (draws, problem(n, d), name == "opgp", m, posterior)
                    for name in ("opgp", "GPyTorch")
                },
            )
    for n, d in [(2000, 64), (100, 4)]:
        yield (
            f"separable, n={n}, d={d}",
            {task: (separable, problem(n, d), task) for task in SEPARABLE_TASKS},
        )
    for sizes in (
        problem(2000, 64),
        problem(1000, 8),
        problem(100, 4),
        problem(500, 4, terms=2),
        problem(400, 5, missing=0.2),
    ):
        title = f"path, n={sizes.n}, d={sizes.d}, {sizes.terms} terms, {sizes.missing:.0%} missing"
        yield title, {f"{count} penalties": (path, sizes, count) for count in (1, 50)}
    for n, dtype in [(500, torch.float64), (500, torch.complex128), (50, torch.complex128)]:
        jobs = {
            name: (realization, problem(n, 4, terms=2), name == "realize", dtype)
            for name in ("eigh", "realize")
        }
        yield f"dense realization, nd={4 * n}, {dtype}", jobs


def main():
    options = arguments(__doc__)
    for title, jobs in rows(options.device):
        if options.only in title:
            show(title, {name: (measure(*job), {}) for name, job in jobs.items()})


if __name__ == "__main__":
    main()
