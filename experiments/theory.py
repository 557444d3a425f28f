"""The expansion, ridge, and a realization: python -m experiments.theory."""

import torch
from gpytorch.kernels import MaternKernel, RBFKernel

import opgp
from opgp import dilation, kernels

from .figures import options, panels, save

COUPLING = torch.tensor([[2, 1j], [-1j, 1]], dtype=torch.complex128)
BASES = {"Matérn-1/2": lambda: MaternKernel(0.5), "Matérn-5/2": MaternKernel, "RBF": RBFKernel}


def line(n):
    return torch.linspace(0, 5, n, dtype=torch.float64)


def expansion(folder):
    """The variance that a truncated expansion reports as left out, beside that of its error."""
    axes, x, ranks = panels(2), line(200), [1, 2, 4, 8, 16, 32, 64, 128]
    for colour, (name, base) in enumerate(BASES.items()):
        kernel = kernels.Separable(base(), COUPLING)
        whole = dilation.dilate(kernel, x)
        z = torch.randn(2000, whole.rank, dtype=torch.complex128)
        kept = [rank for rank in ranks if rank < whole.rank]
        parts = [dilation.dilate(kernel, x, rank=rank) for rank in kept]
        errors = [whole.expand(z) - part.expand(z[:, : part.rank]) for part in parts]
        measured = [error.abs().square().mean().item() / 1.5 for error in errors]
        reported = [part.omitted_fraction for part in parts]
        axes[0].loglog(kept, reported, color=f"C{colour}", label=name)
        axes[0].loglog(kept, measured, "o", color=f"C{colour}")
        worst = max(abs(a / b - 1) for a, b in zip(measured, reported, strict=True))
        print(f"{name}: {reported[4]:.2g} left out at rank 16; draws agree within {worst:.1%}")
        if name == "Matérn-5/2":
            for part in (parts[2], parts[4], whole):
                draw = part.expand(z[:1, : part.rank])[0, :, 0].real
                axes[1].plot(x, draw, label=f"rank {part.rank}")
    axes[0].set(
        xlabel="rank",
        ylabel="share of variance left out",
        title="Reported (lines) and drawn (dots)",
    )
    axes[1].set(xlabel="s", ylabel="Re W(s), first output", title="One Matérn-5/2 draw")
    for each in axes:
        each.legend()
    save(axes, folder / "expansion.png")


def ridge_and_posterior(folder):
    """The primal problem, solved by least squares over the RKHS coordinates, beside the mean."""
    axes, x, new = panels(2), 5 * torch.rand(25, dtype=torch.float64), line(120)
    kernel = kernels.Separable(MaternKernel(), COUPLING.real + 0.5)
    noise = kernels.Separable(MaternKernel(0.5), 0.05 * torch.eye(2))
    y = opgp.GaussianProcess(kernel + noise).sample(x)[0].detach()
    data = opgp.Observations(x, y, noise_kernel=noise)
    v = dilation.dilate(kernel, x)
    whiten = torch.linalg.cholesky(noise.gram(x).to_dense().detach()).inverse()
    design = torch.cat([whiten @ v.dense().T, torch.eye(v.rank)])
    target = torch.cat([whiten @ y.flatten(), torch.zeros(v.rank)])
    primal = v.element(torch.linalg.lstsq(design, target[:, None]).solution[:, 0])(new)
    with torch.no_grad():
        law = opgp.GaussianProcess(kernel).condition(data).predict(new)
    gaps = [
        (curve - law.mean).abs().max() for curve in (primal, opgp.ridge(kernel, data).predict(new))
    ]
    print("From the posterior mean: the primal solution {:.1e}, ridge {:.1e}".format(*gaps))
    axes[0].fill_between(new, *(bound[:, 0] for bound in law.interval()), alpha=0.2)
    axes[0].plot(new, law.mean[:, 0], label="posterior mean")
    axes[0].plot(new[::3], primal[::3, 0], ".", label="primal solution")
    axes[0].plot(x, y[:, 0], "k+", label="data")
    axes[0].set(xlabel="s", ylabel="first output", title="Ridge under a noise kernel")
    axes[0].legend()
    path = opgp.ridge_path(kernel, data, torch.logspace(-3, 3, 50))
    axes[1].loglog(path.penalties, path.loo_errors)
    axes[1].set(xlabel="penalty", ylabel="leave-one-out error", title="Its path")
    save(axes, folder / "ridge.png")


def realization(folder):
    axes, sizes = panels(2), [3, 6, 12, 25, 50, 100]
    transform = torch.tensor([[1, 2j], [0, 0.5]], dtype=torch.complex128)
    for colour, (name, base) in enumerate(BASES.items()):
        short = base()
        short.lengthscale = 0.4
        signed = kernels.Separable(base(), COUPLING) - kernels.Separable(short, torch.eye(2))
        found = [
            dilation.realize(signed.congruence(transform), signed, transform, line(n))
            for n in sizes
        ]
        transfer = [r.diagnose().residual.max().item() for r in found]
        isometry = [(r.W @ r.W.mH @ r.W - r.W).to_dense().abs().max().item() for r in found]
        axes[0].loglog(sizes, [r.residual for r in found], "o-", color=f"C{colour}", label=name)
        axes[0].loglog(sizes, transfer, "x--", color=f"C{colour}")
        axes[1].loglog(sizes, isometry, "o-", label=name)
        print(
            f"{name}, 100 points: W X - Y {found[-1].residual:.1e}, "
            f"T12 {transfer[-1]:.1e}, W W* W - W {isometry[-1]:.1e}"
        )
    axes[0].set(
        xlabel="points", ylabel="relative residual", title="W X = Y (solid), T12 V = V (dashed)"
    )
    axes[1].set(xlabel="points", ylabel="largest entry", title="W W* W − W", ylim=(1e-17, 1e-12))
    axes[0].legend()
    save(axes, folder / "realization.png")


def main():
    folder = options(__doc__).out
    for experiment in (expansion, ridge_and_posterior, realization):
        torch.manual_seed(0)
        experiment(folder)


if __name__ == "__main__":
    main()
