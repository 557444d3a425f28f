"""Long series, the approximate solvers, and the H100 rows of the matrix-free product.

python -m experiments.benchmarks.scale [--only TEXT] [--device cuda]
"""

from importlib.util import find_spec
from pathlib import Path

import gpytorch
import numpy as np
import torch
from gpytorch.kernels import MaternKernel, RBFKernel

import opgp
from opgp.solvers import Dense, Inducing, Iterative
from opgp.solvers.lazy import LazySystem
from opgp.solvers.products import Gram
from opgp.solvers.workers import Workers

from ..figures import panels, save
from .harness import arguments, measure, relative_error, show
from .problems import Problem
from .steps import compare, compare_problems, loop_step, process_step


class Series(Problem):
    """One Matérn-3/2 term on the line, with fifty points to a unit."""

    def points(self, count=None):
        return self._random(0, self.n, 1).sort(0).values * self.n / 50

    def base(self, term):
        return MaternKernel(1.5).to(self.device, torch.float64)


class TwoTerms(Problem):
    """A Matérn-5/2 and an RBF term on the unit square, with data drawn from them and noise 0.1."""

    def points(self, count=None):
        return super().points(count)[:, :2]

    def base(self, term):
        kernel = (RBFKernel() if term else MaternKernel()).to(self.device, torch.float64)
        kernel.lengthscale = 0.5 if term else 0.3
        return kernel

    def noise(self):
        return 0.1 + 0 * super().noise()

    @torch.no_grad()
    def targets(self):
        kernel = sum(opgp.kernels.Separable(self.base(t), self.coupling(t)) for t in (0, 1))
        law = opgp.GaussianProcess(kernel).predict(self.points(), noise=0.1)
        return law.sample(generator=torch.Generator().manual_seed(0))[0]


def scalar_series(problem, peer):
    """The density and its gradient in the lengthscale, the variance and the noise, under JAX."""
    import jax

    jax.config.update("jax_enable_x64", True)
    t, y = problem.points()[:, 0].numpy(), problem.targets()[:, 0].numpy()

    def density(raw, variance, noise):
        scale, sigma = jax.nn.softplus(raw), variance**0.5
        if peer == "tinygp":
            import tinygp

            kernel = tinygp.kernels.quasisep.Matern32(scale, sigma)
            return tinygp.GaussianProcess(kernel, t, diag=noise).log_probability(y)
        import celerite2.jax as celerite

        process = celerite.GaussianProcess(
            celerite.terms.Matern32Term(sigma=sigma, rho=scale, eps=1e-5)
        )
        process.compute(t, diag=noise + 0 * t, check_sorted=False)
        return process.log_likelihood(y)

    step = jax.jit(jax.value_and_grad(density, (0, 1, 2)))

    def job():
        value, gradient = step(0.0, problem.coupling(0).item(), problem.noise().item())
        return float(value), torch.tensor([[float(gradient[0])]], dtype=torch.float64)

    return job


def series(only):
    names = ["density error", "gradient error"]
    if only in (title := "series, d=4, by n"):
        show(
            title, {n: (measure(process_step, Series(n, 4), budget=15), {}) for n in (10**5, 10**6)}
        )
    for n, d, missing in (5000, 4, 0), (700, 3, 0), (1500, 5, 0.15):
        if only in (title := f"series, n={n}, d={d}, {missing:.0%} missing"):
            problem = Series(n, d, missing)
            peer = measure(loop_step, problem, False)
            ours = measure(loop_step, problem, True)
            errors = dict(zip(names, map(relative_error, ours.result, peer.result), strict=True))
            show(title, {"opgp": (ours, errors), "GPyTorch, exact": (peer, {})})
    for n in 10**4, 10**6:
        if only in (title := f"series, one output, n={n}"):
            problem = Series(n, 1)
            contenders = {"opgp": (process_step, problem)}
            contenders |= {peer: (scalar_series, problem, peer) for peer in ("tinygp", "celerite2")}
            compare(f"{title}; errors against opgp", contenders, process_step(problem)(), names)


def approximation(problem, solver, quantity):
    """A solver of opgp, or GPyTorch with its defaults or with `fast_pred_var`."""
    new, model = problem.points(100), problem.peer() if isinstance(solver, str) else problem.ours()

    @torch.no_grad()
    def job():
        if isinstance(solver, str):
            model.train(quantity == "log density")
            model.prediction_strategy = None
            if quantity == "log density":
                return model.likelihood(model(*model.train_inputs)).log_prob(model.train_targets)
            with gpytorch.settings.fast_pred_var(solver == "fast_pred_var"):
                return model(new).variance
        if quantity == "log density":
            return model.prior.log_prob(model.process.data, solver=solver)
        return model.prior.condition(model.process.data, solver=solver).predict(new).variance

    return job


def trade_off(out):
    problem, axes = TwoTerms(2000, 4, terms=2), panels(2)
    families = {
        "Inducing": [Inducing(count) for count in (25, 50, 100, 200, 400, 800)],
        "Iterative": [
            Iterative(tolerance=t, rank=r) for t, r in ((0.1, 200), (0.01, 400), (1e-6, None))
        ],
        "GPyTorch": ["default", "fast_pred_var"],
    }
    for each, quantity in zip(axes, ("log density", "variances"), strict=True):
        exact = measure(approximation, problem, Dense(), quantity, budget=0)
        rows = {"exact": (exact, {})}
        for family, solvers in families.items():
            points = []
            for solver in solvers[
                : 1 if (family, quantity) == ("GPyTorch", "log density") else None
            ]:
                found = measure(approximation, problem, solver, quantity, budget=0)
                miss = found.result - exact.result
                error = (
                    (miss if quantity == "log density" else miss / exact.result).abs().max().item()
                )
                name = (
                    f"Iterative({solver.tolerance}, rank={solver.rank})"
                    if family == "Iterative"
                    else solver
                )
                rows[str(name)] = found, {"error": error}
                points.append((found.seconds, error))
            each.loglog(*np.transpose(points), "s" if family == "GPyTorch" else "o-", label=family)
        show(f"Two terms, n=2000, d=4: {quantity}", rows)
        each.axvline(exact.seconds, color="gray", linestyle=":", label="exact")
        label = "error, nats" if quantity == "log density" else "largest relative error"
        each.set(title=quantity.capitalize(), xlabel="seconds", ylabel=label)
    axes[0].legend()
    save(axes, out / "approximations.png")


def inducing_outputs(only):
    """The errors are those of the bound itself. At the larger size there is no dense answer."""
    for n in 20_000, 2000:
        if only in (title := f"inducing, 256 points, one separable term, n={n}"):
            problems = {"one output": Problem(n, 1), "3 outputs": Problem(n, 3)}
            compare_problems(title, problems, Inducing(256), dense=n <= 2000)


def cube(n, d, device):
    x = torch.rand(n, 4, device=device)
    base = MaternKernel().to(x)
    base.lengthscale = 0.3
    problem = Problem(n, d, device=device)
    prior = opgp.GaussianProcess(opgp.kernels.Separable(base, problem.coupling(0).float()))
    y = (x @ torch.randn(4, d, device=device)).sin() + 0.1**0.5 * torch.randn(n, d, device=device)
    return prior.float().requires_grad_(False), opgp.Observations(x, y, noise=0.1)


def product(n, way, device):
    prior, data = cube(n, 1, device)
    vectors, x, base = torch.randn(n, 16, device=device), data.x, prior.kernel.base_kernel
    if way == "opgp":
        gram = Gram(LazySystem(prior.problem(data), Iterative()), Workers(False))
        return lambda: (gram.matmul(vectors[:, None])[:, 0] / prior.kernel.coupling.matrix).cpu()
    if way == "KeOps":
        peer = gpytorch.kernels.keops.MaternKernel().to(x).requires_grad_(False)
        peer.lengthscale = 0.3
        return lambda: (peer(x) @ vectors).cpu()
    return lambda: torch.cat([base(rows, x).to_dense() @ vectors for rows in x.split(4096)]).cpu()


def solve(n, device):
    prior, data = cube(n, 16, device)
    return lambda: prior.condition(data, solver=Iterative(tolerance=1e-3)).conditioning().residual


def matrix_free(only, device):
    """On the CPU the sizes are cut, and the product is the tiled one."""
    small, large = (16_384, 20_000) if device == "cpu" else (131_072, 500_000)
    if only in (title := f"product with 16 columns, n={small}, float32"):
        ways = ["opgp", "GPyTorch, in chunks", *["KeOps"] * bool(find_spec("pykeops"))]
        found = {way: measure(product, small, way, device) for way in ways}
        truth = found["GPyTorch, in chunks"].result
        show(
            title,
            {w: (m, {"difference": relative_error(m.result, truth)}) for w, m in found.items()},
        )
    if only in (title := f"solve to 1e-3, n={large}, d=16, float32"):
        found = measure(solve, large, device)
        show(title, {"opgp": (found, {"residual": found.result})})
    if device != "cpu" and only in (title := "step, 10% missing, n=10000, d=16"):
        show(title, {"opgp": (measure(process_step, Problem(10_000, 16, 0.1, device=device)), {})})


def main():
    options = arguments(__doc__)
    if options.device == "cpu":
        series(options.only)
        inducing_outputs(options.only)
        if options.only in "approximations":
            trade_off(Path("results"))
    matrix_free(options.only, options.device)


if __name__ == "__main__":
    main()
