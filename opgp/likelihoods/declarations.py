"""How files hold likelihoods."""

import math
from operator import attrgetter
from typing import Any

from ..saving import declare
from .continuous import Censored, Gaussian, StudentT
from .discrete import Bernoulli, Binomial, Classes, NegativeBinomial, Poisson
from .outputs import Likelihoods


def _with(kind: Any) -> Any:
    """Its constructor, whose first argument is None if the data hold one for each row."""

    def build(given: float | None) -> Any:
        return kind(None if given is None else float(given))

    return build


def _censored(lower: float | None, upper: float | None, by_row: bool) -> Censored:
    result = Censored(0.0 if by_row else None if lower is None else float(lower), upper)
    result.given = None if by_row else result.given
    return result


for _kind in Gaussian, StudentT, Bernoulli, Classes:
    declare(_kind, name=f"opgp.likelihoods.{_kind.__name__}")
for _kind in Binomial, Poisson, NegativeBinomial:
    declare(
        _kind, _with(_kind), name=f"opgp.likelihoods.{_kind.__name__}", given=attrgetter("given")
    )
declare(
    Censored,
    _censored,
    name="opgp.likelihoods.Censored",
    lower=lambda one: None if one.given == -math.inf else one.given,
    by_row=lambda one: one.given is None,
)
declare(Likelihoods, each=lambda all_: list(all_.each))
