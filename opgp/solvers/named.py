"""Requests for one exact method."""

from ..linalg.plans import Plan, Solver


class Dense(Solver):
    """One Cholesky factorization of all observed values. It applies to everything."""

    def accepts(self, plan: Plan) -> bool:
        return plan.steps == ("dense",)


class Eigen(Solver):
    """An eigendecomposition of the scalar kernel, for one separable term and many outputs."""

    step = "eigendecomposition"


class Band(Solver):
    """A reduction of the scalar kernel to a band, for one separable term and several outputs."""

    step = "band"


class PerOutput(Solver):
    """One Cholesky factorization per output, for separable terms whose couplings commute."""

    step = "Cholesky per output"


class Independent(Solver):
    """One Cholesky factorization per output, for diagonal couplings with any variances and gaps."""

    step = "independent outputs"


class LowRankMixing(Solver):
    """A projection of the data onto the joint range of low-rank couplings."""

    step = "low-rank mixing"


class StateSpace(Solver):
    """A Kalman filter and smoother, for one input column and sums of separable Matérn terms."""

    def accepts(self, plan: Plan) -> bool:
        return plan.steps[0].startswith("state space")


class Woodbury(Solver):
    """The Woodbury identity, for kernels with factored terms."""

    step = "Woodbury"
