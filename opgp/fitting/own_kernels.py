"""Candidates under which the outputs do not all have one kernel."""

from dataclasses import replace
from typing import Any

import torch
from gpytorch.kernels import ScaleKernel
from torch import Tensor

from ..data.observations import Observations
from ..kernels import OwnKernels, Separable, SharedPlusOwn, Trend, Triangular
from ..kernels.categorical import with_categories
from ..kernels.means import Mean
from ..likelihoods.outputs import Likelihoods
from ..linalg.matrices import mm
from ..models.moments import Moments
from .optimiser.candidate import Candidate
from .optimiser.subsets import DENSE_FLOPS
from .search import Comparison, Fitted
from .shared_kernels import FIRST, RBF, ROUGH, SMOOTH, TIED, WIDE, Menu, stationary
from .training import Training

_OUTPUTS = 24  # at most, that are fitted one by one
_ALONE_FLOPS = 4e9  # of a step on each output, in all
_NEARLY = 10.0  # nats
_SMALL = 500  # values, on which any candidate is cheap


def differing_outputs(menu: Menu) -> None:
    """Each output alone; each after the earlier ones; and a shared term with a second one."""
    if menu.d == 1 or menu.p > WIDE or not menu.free:
        return
    smoothness, tied, joint = menu.best_single()
    _two_terms(menu, smoothness, tied, joint)
    table = _Table.of(menu, joint)
    if table is None:
        return
    alone = [table.fit(j, [], smoothness, tied) for j in range(menu.d)]
    separate = sum(found.leader.score for found in alone)
    if separate > menu.found.leader.score - _NEARLY:
        for found in alone:
            table.refine(found, [])
        table.join("a kernel for each output", OwnKernels, alone)
    if menu.training.likelihoods is not None:  # an output's latent values are not known to the next
        return
    order = sorted(range(menu.d), key=lambda j: -int(table.y[:, j].isnan().logical_not().sum()))
    chained, total = list(alone), alone[order[0]].leader.score
    for place, j in enumerate(order[1:], 1):
        chained[j] = table.fit(j, order[:place], smoothness, tied)
        total += chained[j].leader.score
    # With gaps the scalar fits rest on guesses, so their evidence says little.
    unsure = table.y.numel() <= _SMALL and table.y.isnan().any()
    if not unsure and total < max(menu.found.leader.score - 3 * _NEARLY, separate - _NEARLY / 2):
        return
    for place, j in enumerate(order):
        table.refine(chained[j], order[:place])
    for shared in True, False:
        name = "triangular" + (" with shared noise" if shared else "")
        table.join(name, Triangular, chained, order=order, shared_noise=shared)


def _two_terms(menu: Menu, smoothness: str, tied: bool, joint: Fitted) -> None:
    """A shared term and one for each output; and two shared ones, if a sum of kernels gained."""
    values, d, found = int(menu.data.observed.sum()), menu.d, menu.found
    # Correlations that are held at zero for now will make the system dense when they are learned.
    if values < 20 * d or (joint.candidate.crowded() and values**3 > DENSE_FLOPS):
        return
    name = next((name for name in found if name.startswith(f"{ROUGH} + ")), "")
    names = [smoothness, smoothness if smoothness in (SMOOTH, RBF) else SMOOTH]
    like, shares = joint, [0.9, 0.1]
    if gained := bool(name) and found[name].outcome.evidence > joint.outcome.evidence + 1:
        like, names = found[name], name.partition(",")[0].split(" + ")
        shares = [like.parts.kernel.base_kernel.kernels[0].outputscale.item(), 1.0]

    @torch.no_grad()
    def attempt(name: str, kernel: Any, order: list[int]) -> Fitted | None:
        candidate = menu.training.begin(kernel.to(menu.data.x), scan=False)
        candidate.start_as(like.candidate)
        matrix = like.parts.kernel.coupling.matrix
        # Couplings in proportion would commute, and a step would seem cheaper than the next ones.
        matrices = matrix, 0.9 * matrix + 0.1 * matrix.diag().diag()
        for i, term, start in zip(order, kernel.kernels, matrices, strict=True):
            stationary(term)[0].lengthscale = stationary(like.parts.kernel)[i * gained].lengthscale
            term.coupling.approximate(shares[i] * start)
            _inherit(candidate, term, like.candidate, like.parts.kernel, i * gained)
        return menu.affordable(name + TIED * tied, candidate)

    order = [1, 0] if gained and smoothness != ROUGH else [0, 1]  # the main term is shared
    shared, own = (menu.coded(menu.base(names[i])) for i in order)
    kernel = SharedPlusOwn(shared, own, d, complex=menu.training.complex)
    fitted = attempt(f"shared {names[order[0]]} + own {names[order[1]]}", kernel, order)
    costly = fitted is not None and fitted.candidate.cost > DENSE_FLOPS / 5
    doubtful = fitted is found.leader or like.score < joint.score + 1
    if gained and values >= 5 * d**2 and not (costly and doubtful):
        first, second = (menu.term(menu.base(name)) for name in names)
        attempt("{} + {}, a coupling each".format(*names), first + second, [0, 1])


def _inherit(candidate: Candidate, part: Any, old: Candidate, source: Any, place: int = 0) -> None:
    """Gives the lengthscales of `part` the prior of those at that place in `source`."""
    new = candidate.block_of(stationary(part)[0].raw_lengthscale)
    earlier = old.block_of(stationary(source)[place].raw_lengthscale)
    new.expected, new.tied = earlier.expected, earlier.tied


class _Table:
    """The outputs on the compared rows, as scalar problems.

    Attributes:
        y: (n, d), less the prior mean unless that is a learned constant.
        filled: those values in units of their spread, with the joint model's guess in the gaps.
    """

    def __init__(self, menu: Menu, joint: Fitted, data: Observations, y: Tensor) -> None:
        self.menu, self.x, self.y, self.noise = menu, data.x, y, data.noise
        self.sites = data.sites
        mean = menu.training.mean
        self.learned = mean.function is None and mean.raw_constant.requires_grad
        self.units = menu.training.moments.variances.sqrt()
        with torch.no_grad():
            guess = joint.candidate.posterior.predict(data.x).mean.reshape(y.shape)
            offset = 0 if self.learned else mean.at(data.x, menu.d)
        self.y, filled = y - offset, y.where(~y.isnan(), guess) - offset
        self.centre = filled.mean(0) * self.learned
        self.filled = (filled - self.centre) / self.units

    @classmethod
    def of(cls, menu: Menu, joint: Fitted) -> "_Table | None":
        data, training = joint.candidate.problem.data, menu.training
        plain = not training.data.sources and data.noise_covariance is None and not training.complex
        fixed_mean = (
            training.mean.function is not None or not training.mean.raw_constant.requires_grad
        )
        if not plain or menu.d > _OUTPUTS or (training.likelihoods and fixed_mean):
            return None
        if training.likelihoods is not None:  # its first sites, which are of the size of the data
            data = training.data if menu.found.rows is None else training.data.take(menu.found.rows)
        y = data.values
        if data.directions is not None:
            if data.layout.cells is None or data.noise is not None:
                return None
            y = data.layout.arrange(y[..., None])[..., 0]
            y = y if data.layout.observed is None else y.where(data.layout.observed, torch.nan)
            data = Observations(data.x[data.layout.distinct], y)
        counts = (~y.isnan()).sum(0)
        each = 1e6 * counts.clamp_max(2000) if menu.chain else 1.3 * counts**3 + 800 * counts**2
        return cls(menu, joint, data, y) if counts.min() and each.sum() <= _ALONE_FLOPS else None

    def _menu(self, found: Comparison, earlier: list[int]) -> "_Scalar":
        return _Scalar(found, self.menu.columns, len(earlier))

    def fit(self, j: int, earlier: list[int], smoothness: str, tied: bool) -> Comparison:
        """Output j, with the `earlier` ones as further columns that a linear kernel reads."""
        seen, joint = ~self.y[:, j].isnan(), self.menu.training
        noise = None if self.noise is None else self.noise.expand(len(seen), -1)[seen, j]
        x = torch.cat([self.x, self.filled[:, earlier]], 1)[seen]
        data = Observations(x, self.y[seen, j], noise=noise)
        moments = Moments.of(data, mean=None if self.learned else Mean(0.0))
        options: Any = dict.fromkeys(("unlogged", "levels", "variation", "likelihoods", "settled"))
        if joint.likelihoods is not None and j not in joint.likelihoods.gaussian:
            assert self.sites is not None
            data.sites, options["likelihoods"] = (
                self.sites[seen, j, None],
                joint.likelihoods.alone(j),
            )
            moments = replace(moments, covariance=joint.moments.covariance[j, j].view(1, 1))
        mean = Mean(moments.centre, learned=self.learned)
        found = Comparison(replace(joint, data=data, moments=moments, mean=mean, **options))
        menu = self._menu(found, earlier)
        candidate = found.training.begin(menu.term(menu.base(smoothness)), tied=tied)
        menu.attempt(smoothness + TIED * tied, candidate)
        return found

    def refine(self, found: Comparison, earlier: list[int]) -> None:
        """Tries smoother or rougher kernels for as long as that gains."""
        menu, ladder = self._menu(found, earlier), [ROUGH, FIRST, SMOOTH, RBF]
        ladder = ladder[:3] if self.menu.chain else ladder
        for direction in 1, -1:
            while True:
                smoothness, tied, best = menu.best_single()
                place = ladder.index(smoothness) + direction
                if not 0 <= place < len(ladder) or menu.single(ladder[place], tied):
                    break
                if menu.vary(ladder[place], tied, smoothness, best).score < best.score + 0.5:
                    break

    @torch.no_grad()
    def join(self, name: str, kind: type, fits: list[Comparison], **options: Any) -> None:
        """One candidate from the scalar fits."""
        menu, d = self.menu, self.menu.d
        if not options.get("shared_noise", True) and self.y.numel() > 2 * _SMALL:
            return
        if options.get("shared_noise") and not menu.training.excess_noise:
            return
        leaders = [found.leader for found in fits]
        bases = [stationary(leader.parts.kernel)[0] for leader in leaders]
        latents = [
            menu.base(found.best.partition(",")[0], base.lengthscale)
            for found, base in zip(fits, bases, strict=True)
        ]
        kernel = kind([ScaleKernel(menu.coded(k)) for k in latents], **options).to(self.x)
        training: Training = menu.training
        if training.variation:
            training = replace(training, variation=training.variation._replace(each=True))
        candidate = training.begin(kernel, scan=False)
        regression, order = self.x.new_zeros(d, d), options.get("order", [])
        variances, constants = self.x.new_zeros(2, d)
        for j, (leader, latent) in enumerate(zip(leaders, kernel.latents, strict=True)):
            own: Any = leader.parts
            size = own.kernel.coupling.matrix[0, 0] / self.units[j] ** 2
            scale = next(
                (k.outputscale for k in own.kernel.modules() if isinstance(k, ScaleKernel)), 1
            )
            latent.outputscale = size * scale
            block = candidate.block_of(latent.raw_outputscale)  # its prior is that of a variance
            block.expected, block.width = block.expected + candidate.understated[j] + 1, 1.3
            _inherit(candidate, latent, leader.candidate, own.kernel)
            constants[j] = own.mean.constant.sum() - self.centre[j]
            variances[j] = own.noise.matrix[0, 0] if own.noise else 0
            if earlier := order[: order.index(j)] if order else []:
                problem = leader.candidate.problem
                weights = leader.candidate.solver.condition(problem).weights[:, 0, 0]
                level = size * self.units[j] * weights / 2  # the linear kernel's share
                regression[j, earlier] = level @ problem.x[:, menu.p :] / len(earlier)
                constants[j] += level.sum() * self.units[j]
        loadings = torch.linalg.inv(torch.eye(d).to(self.x) - regression)
        if order:
            kernel.loadings.assign(loadings)
        if self.learned:
            shifts = self.units * mm(loadings, (constants / self.units)[:, None])[:, 0]
            candidate.parts.mean.raw_constant.copy_((self.centre + shifts)[:, None])
        noise: Any = candidate.parts.noise
        if isinstance(noise, Likelihoods):
            noise.continue_from([leader.parts.noise for leader in leaders])
        elif noise is not None:
            getattr(noise, "own", noise).approximate(variances.diag())
        menu.affordable(name, candidate)


class _Scalar(Menu):
    """For one output, whose last `extra` columns are earlier outputs."""

    def __init__(self, found: Comparison, columns: Any, extra: int) -> None:
        super().__init__(found, columns)
        self.p, self.extra = self.p - extra, extra

    def base(self, smoothness: str, lengthscale: Tensor | None = None, **options: Any) -> Any:
        on = {"active_dims": list(range(self.p))} if self.extra else {}
        return super().base(smoothness, lengthscale, ard_num_dims=self.p, **on)

    def term(self, kernel: Any) -> Separable:
        if not self.extra:
            return super().term(kernel)
        line = Trend(0.0, 1.0, active_dims=list(range(self.p, self.p + self.extra)))
        names = [*self.columns.categorical, *self.extra * [None]]
        own = self.scaled(with_categories(kernel, names), 0.2)
        return Separable(own + line, 2 * self.extra * self.training.moments.covariance).to(
            self.data.x
        )
