"""Dense Gaussian inference from the textbook formulas. It shares no code with opgp."""

import math

import torch


def matern(x1, x2, lengthscale, nu):
    squares = ((x1[:, None] - x2[None]) / lengthscale).square().sum(-1)
    if nu == math.inf:
        return torch.exp(-squares / 2)
    r = torch.where(squares > 0, squares.clamp_min(1e-300).sqrt(), 0) * math.sqrt(2 * nu)
    return {0.5: 1, 1.5: 1 + r, 2.5: 1 + r + r**2 / 3}[nu] * torch.exp(-r)


def season(x1, x2, period, smoothness, harmonics):
    orders = torch.arange(1, harmonics + 1, dtype=torch.float64)
    weights = orders ** (-2 * smoothness)
    return (
        torch.cos(2 * math.pi * (x1 - x2.T)[..., None] * orders / period) @ weights / weights.sum()
    )


def trend(x1, x2, centre, spread):
    return (1 + ((x1[:, None] - centre) * (x2[None] - centre) / spread**2).mean(-1)) / 2


def kron(scalar, coupling):
    return torch.kron(scalar.contiguous(), coupling.contiguous())


def observation_matrix(n, d, directions):
    """Maps the n·d function values to all values of y, gaps included."""
    if directions is None:
        return torch.eye(n * d, dtype=torch.float64)
    return torch.block_diag(*directions.reshape(n, -1, d).conj())


class Dense:
    """`gram(x1, x2)` returns the dense point-major matrix. `mean(x)` is (n, d)."""

    def __init__(
        self, gram, x, y, *, mean=None, directions=None, noise=None, noise_covariance=None,
        noise_gram=None, complex=False,
    ):  # fmt: skip
        self.gram, self.x = gram, x
        prior = gram(x, x)
        n = len(x)
        self.d = d = len(prior) // n
        self.complex = complex or prior.is_complex()
        self.dtype = torch.complex128 if self.complex else torch.float64
        self.mean = mean or (lambda points: torch.zeros(len(points), d, dtype=torch.float64))
        if noise_gram is not None:
            prior = prior + noise_gram
        if noise_covariance is not None:
            prior = prior + torch.block_diag(*noise_covariance.expand(n, d, d))
        self.seen = ~y.flatten().isnan()
        self.a = observation_matrix(n, d, directions).to(self.dtype)[self.seen]
        self.covariance = self.a @ prior.to(self.dtype) @ self.a.mH
        if noise is not None:
            variances = torch.as_tensor(noise, dtype=torch.float64).expand(y.shape).flatten()
            self.covariance = self.covariance + torch.diag(variances[self.seen])
        self.residual = y.flatten()[self.seen] - self.a @ self.mean(x).flatten().to(self.dtype)

    def log_prob(self):
        quadratic = (self.residual.conj() @ torch.linalg.solve(self.covariance, self.residual)).real
        total = quadratic + torch.linalg.slogdet(self.covariance)[1]
        if self.complex:
            return -total - len(self.residual) * math.log(math.pi)
        return -0.5 * (total + len(self.residual) * math.log(2 * math.pi))

    def predict(self, x):
        """The mean (m, d) and covariance (m, d, m, d) of f(x)."""
        m, d = len(x), self.d
        cross = self.gram(x, self.x).to(self.dtype) @ self.a.mH
        gain = torch.linalg.solve(self.covariance, cross.mH).mH
        mean = self.mean(x) + (gain @ self.residual).view(m, d)
        return mean, (self.gram(x, x) - gain @ cross.mH).view(m, d, m, d)

    def leave_out(self, held):
        """The mean of the residuals at positions `held`, and their covariance, given the rest."""
        rest = [i for i in range(len(self.residual)) if i not in held]
        cross = self.covariance[held][:, rest]
        gain = torch.linalg.solve(self.covariance[rest][:, rest], cross.mH).mH
        return gain @ self.residual[rest], self.covariance[held][:, held] - gain @ cross.mH


def assert_close(actual, expected, tolerance=1e-8):
    """To `tolerance`, relative to the largest expected value."""
    actual, expected = torch.as_tensor(actual).detach(), torch.as_tensor(expected).detach()
    assert actual.shape == expected.shape
    assert torch.equal(actual.isnan(), expected.isnan())
    if expected.numel():
        error = (actual - expected).nan_to_num().abs().max()
        assert error <= tolerance * expected.nan_to_num().abs().max().clamp_min(1e-20)


def assert_same_gradients(actual, expected, leaves, tolerance=1e-8):
    leaves = [leaf for leaf in leaves if leaf.numel()]
    got = torch.autograd.grad(actual, leaves, retain_graph=True, materialize_grads=True)
    wanted = torch.autograd.grad(expected, leaves, retain_graph=True, materialize_grads=True)
    floor = 1e-3 * max(1, *(b.abs().max() for b in wanted))  # for those that are zero
    for a, b in zip(got, wanted, strict=True):
        assert (a - b).abs().max() <= tolerance * b.abs().max().clamp_min(floor)


def assert_draws(draws, mean, covariance):
    """The sample moments lie within five standard errors; complex draws are circular."""
    count = len(draws)
    centred = (draws - mean).reshape(count, -1).detach()
    covariance = covariance.reshape(centred.shape[1], -1).detach()
    deviation = covariance.diagonal().real.clamp_min(1e-12).sqrt()
    assert (centred.mean(0).abs() < 5 * deviation / count**0.5).all()
    bound = 5 * (2 / count) ** 0.5 * torch.outer(deviation, deviation)
    assert ((centred.T @ centred.conj() / count - covariance).abs() < bound).all()
    if draws.is_complex():
        assert ((centred.T @ centred / count).abs() < bound).all()
