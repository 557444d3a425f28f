"""Maps from a latent value to an expected one, and their moments under a normal law."""

import math
from typing import Literal

import torch
from torch import Tensor
from torch.special import ndtr, ndtri

from .quadrature import legendre

Link = Literal["identity", "log", "probit"]
LINKS: tuple[Link, ...] = "identity", "log", "probit"

_HUGE = 300.0  # an exponent whose square is still finite


def expected(link: Link, mean: Tensor, variance: Tensor | None = None) -> Tensor:
    """E g(f) for a normal f, or g(mean) without a variance."""
    if link == "log":
        return (mean if variance is None else mean + variance / 2).clamp_max(_HUGE).exp()
    if link == "probit":
        return ndtr(mean if variance is None else mean / (1 + variance).sqrt())
    return mean


def latent_of(link: Link, value: Tensor) -> Tensor:
    return value.log() if link == "log" else ndtri(value) if link == "probit" else value


def covariance_of(
    links: tuple[Link, Link], means: Tensor, variances: Tensor, covariance: Tensor
) -> Tensor:
    """Cov(g(a), h(b)) for normal a and b. The means and the variances are stacked, (2, ...)."""
    if LINKS.index(links[0]) > LINKS.index(links[1]):
        return covariance_of(links[::-1], means.flip(0), variances.flip(0), covariance)
    first, second = map(expected, links, means, variances)
    scales = (1 + variances).sqrt()
    a, b = means / scales
    match links:
        case "identity", "identity":
            return covariance
        case "identity", "log":
            return covariance * second
        case "identity", "probit":
            return covariance * (-b.square() / 2).exp() / (math.tau**0.5 * scales[1])
        case "log", "log":
            return first * second * covariance.expm1()
        case "log", "probit":
            return first * (ndtr(b + covariance / scales[1]) - second)
    # The bivariate normal density, integrated over its correlation as a sine (Plackett, 1954).
    angle, total = (covariance / scales.prod(0)).asin(), torch.zeros_like(covariance)
    for node, weight in zip(*legendre(24), strict=True):
        sine = (node * angle).sin()
        total = total + weight * (-(a - b).square() / (2 - 2 * sine**2) - a * b / (1 + sine)).exp()
    return total * angle / math.tau
