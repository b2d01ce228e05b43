"""A finished fit, and the function that makes one."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

import numpy as np
from scipy.linalg import block_diag, null_space

from negbin.errors import UndefinedError
from negbin.families import DISPERSION, MEAN, Family, Predictors
from negbin.fitting.absorption import fit_absorbed
from negbin.fitting.effects import Correction, Effects, Terms, with_anchor
from negbin.fitting.fit import fit
from negbin.fitting.irls import RowLikelihood
from negbin.fitting.likelihood import SCALES, Layout, constant_loglik, predictor_scores, row_scores
from negbin.fitting.problem import Problem
from negbin.fitting.rows import Block, Blocks, MemoryBlocks, is_informative
from negbin.fitting.safeguards.basis import in_bases
from negbin.fitting.safeguards.bounded import Edge
from negbin.fitting.safeguards.plateau import Plateau
from negbin.fitting.solver import Iterate, Stop
from negbin.matrix import Floats, Mask, Matrix
from negbin.parallel import cached_property, single_threaded_blas

ABSORBED = "absorbed"
"""The name of the absorbed effects among an estimate's `ranks`."""

# A quasi-likelihood's dispersion is sought in so many fits, to this relative change.
_MOST_DISPERSIONS, _SAME_DISPERSION, _LEAST_DISPERSION = 50, 1e-5, 1e-8
# A fit starts from the last, unless the dispersion has grown by this factor.
_NEAR_DISPERSION = 2.0

RowWeights: TypeAlias = Callable[[Predictors], Floats]
"""A function from the linear predictors to each row's working weight, such as Fisher's."""


def estimate(
    family: Family,
    data: Blocks,
    stop: Stop,
    start: Mapping[str, Floats] | None = None,
    terms: Terms | None = None,
) -> Estimate:
    """Find the maximum likelihood estimate for one response, with the effects of any `terms`.

    `start` may hold, for any predictor, coefficients of its design or its constant value.
    """
    if family.is_quasi and terms and terms.are_integrated and not terms.held:
        return _at_own_dispersion(family, data, stop, start, terms)
    found = _maximum(family, data, stop, start, terms)
    if not found.converged and terms and (bounded := terms.bounded_for(family)):
        second = _maximum(family, data, stop, start, bounded)
        return second if second.converged else found
    return found


def _maximum(
    family: Family,
    data: Blocks,
    stop: Stop,
    start: Mapping[str, Floats] | None,
    terms: Terms | None,
) -> Estimate:
    with np.errstate(all="ignore"), single_threaded_blas():
        problem, effects, correction = Problem.from_blocks(family, data, stop, terms), None, None
        if problem.screening:
            by_ml, maximum, correction = fit_absorbed(problem, start)
        else:
            by_ml = maximum = fit(problem, problem.start(start))
        problem, (_, best, history, edge, plateau) = by_ml.problem, maximum
        if criterion := maximum.problem.criterion:
            if criterion.terms.members:
                effects = Effects.from_criterion(criterion, problem.screening, problem.bases[MEAN])
            problem = _given(problem, effects)
    point = best.params[0], best.information[0], float(by_ml.solution.loglik[0])
    outcome = bool(best.converged[0]), int(best.iterations[0]), tuple(history)
    return Estimate(data, problem, *point, *outcome, edge, plateau, effects, correction)


def _at_own_dispersion(
    family: Family, data: Blocks, stop: Stop, start: Mapping[str, Floats] | None, terms: Terms
) -> Estimate:
    """Estimate a quasi-likelihood's variance components with the rows weighted by 1 / dispersion.

    The fit is repeated until `Estimate.pearson_dispersion` is 1 under those weights. The result is
    then restated for the rows' own weights.
    """

    def divided(dispersion: float, block: Block) -> Block:
        return replace(block, weights=block.row_weights / dispersion)

    dispersion, is_settled, terms = 1.0, False, replace(terms, quadrature=1)
    for _ in range(_MOST_DISPERSIONS):
        found = _maximum(family, data.apply(partial(divided, dispersion)), stop, start, terms)
        ratio = found.pearson_dispersion
        if is_settled := not abs(ratio - 1) > _SAME_DISPERSION:
            break
        dispersion = max(dispersion * ratio, _LEAST_DISPERSION)
        # At far too small a dispersion, a smooth's coefficients can be wild enough to overflow.
        start = found.start if ratio < _NEAR_DISPERSION else None
    at = found.layout.slices[SCALES]
    held = replace(terms, held=dict(enumerate(found.params[at] / np.sqrt(dispersion))))
    final = _maximum(family, data, stop, found.start, held)
    information = final.information.copy()
    information[at], information[:, at] = 0, 0
    information[at, at] = dispersion**2 * found.information[at, at]
    converged, problem = found.converged and is_settled, replace(final.problem, terms=terms)
    effects = final.effects and replace(final.effects, dispersion=final.pearson_dispersion)
    return replace(
        final, problem=problem, information=information, converged=converged, effects=effects
    )


def _given(problem: Problem, effects: Effects | None) -> Problem:
    """Return the problem of the rows given any effects, which then are among the offsets."""
    rows, bases, separations = problem.rows, dict(problem.bases), problem.separations
    if screening := problem.screening:
        rows = MemoryBlocks.from_rows(screening.rows).apply(partial(in_bases, problem.bases))
        bases[MEAN] = replace(bases[MEAN], null=screening.within.null)
        separations = {MEAN: separation} if (separation := screening.separation) else {}
    rows = rows.apply(effects.working) if effects else rows
    pilot = rows if problem.pilot is problem.rows else problem.pilot
    return replace(
        problem, rows=rows, pilot=pilot, bases=bases, separations=separations, criterion=None
    )


@dataclass(frozen=True)
class Estimate:
    """The maximum of a likelihood.

    `params`, `information` and every covariance refer to the working columns of `problem`, which
    are finite and well conditioned. `coefficients` and `jacobian` lead back to the user's.

    Attributes
    ----------
    data
        Every row, with the user's columns. `problem.rows` has those that bear on the fit, as
        `working` gives them.
    information
        Minus the Hessian of the log-likelihood.
    varying_loglik
        The log-likelihood less the family's constant term. A modified fit has the ML fit's.
    edge
        Where an identity or sqrt fit has means of exactly zero.
    plateau
        The directions in which the likelihood levels off. `params` are far out along them.
    effects
        Those of absorbed factors, random terms and smooths, which are not among `params`.
    correction
        What a modified likelihood has done to the ML fit.
    """

    data: Blocks
    problem: Problem
    params: Floats
    information: Floats
    varying_loglik: float
    converged: bool
    iterations: int
    history: tuple[Iterate, ...]
    edge: Edge | None = None
    plateau: Plateau | None = None
    effects: Effects | None = None
    correction: Correction | None = None

    @property
    def family(self) -> Family:
        """The family as it was given."""
        return self.problem.family

    @property
    def layout(self) -> Layout:
        return self.problem.layout

    @cached_property
    def loglik(self) -> float:
        return self.varying_loglik + float(constant_loglik(self.family, self.problem.rows)[0])

    @property
    def height(self) -> float:
        """The value that was maximised, modified or not. Refits of `anchored` compare with it."""
        return self.correction.loglik if self.correction else self.varying_loglik

    def anchored(self) -> Estimate:
        """Return the estimate whose refits keep this fit's modification of the likelihood."""
        if not (self.correction and (screening := self.problem.screening)):
            return self
        anchor = self.correction.anchor
        at_zero = {name: np.array(-np.inf if name == MEAN else 0.0) for name in anchor}
        rows = [with_anchor(anchor, screening.rows), with_anchor(at_zero, screening.separated)]
        return replace(self, data=MemoryBlocks.from_rows(Block.joined(rows)))

    @cached_property
    def nobs(self) -> float:
        """The number of rows with weight and exposure, each counted as often as it stands for."""

        def count(block: Block) -> float:
            return float(block.frequencies[is_informative(block)].sum())

        total = self.data.reduce(count)
        return int(total) if total.is_integer() else total

    @property
    def pearson_sums(self) -> tuple[float, ...]:
        """The sums of 1, w, w r^2 and w^2 r^2 over the rows that are not fitted exactly as 0."""

        def sums(block: Block) -> tuple[float, ...]:
            eta, family = self.layout.predictors(block, self.params[None]), self.family
            squares = (block.y - family.mean(eta)) ** 2 / family.response_variance(eta)
            squares = np.nan_to_num(squares)
            terms = np.ones_like(block.y), squares, block.prior_weights * squares
            return float(block.frequencies.sum()), *(float(block.total(term)[0]) for term in terms)

        with np.errstate(all="ignore"):
            return self.problem.rows.reduce(sums)

    @property
    def penalty(self) -> float:
        """The sum of the squared spherical effects, which is on the scale of a deviance."""
        if not (effects := self.effects):
            return 0.0
        return float(np.sum(effects.u[effects.positions(effects.random + effects.smooths)] ** 2))

    @property
    def pearson_dispersion(self) -> float:
        """Pearson's statistic over its degrees of freedom (Wedderburn, 1974).

        As in REML, the `penalty` is added to allow for the degrees of freedom that effects use.
        """
        squares = self.pearson_sums[2] + self.penalty
        return squares / self.df_resid if self.df_resid > 0 else np.nan

    @property
    def has_likelihood(self) -> bool:
        """Whether maxima can be compared. Those of a quasi-likelihood with random terms cannot."""
        return not (self.family.is_quasi and self.effects and self.effects.random)

    def require_comparable(self) -> None:
        """Refuse a ratio or a profile of a likelihood that this fit does not have."""
        if not self.has_likelihood:
            raise UndefinedError(
                "a quasi-Poisson fit with random terms has no likelihood to compare or to profile; "
                "use Wald's tests and intervals, as in conf_int(method='wald'), or family='nb1', "
                "which has the same form of variance"
            )

    @property
    def constants(self) -> dict[str, float]:
        """The values of the predictors that have no design, such as log(theta)."""
        names = (name for name in self.layout.slices if name not in (*self.problem.bases, SCALES))
        return {name: float(self.params[self.layout.slices[name].start]) for name in names}

    @property
    def fitted_family(self) -> Family:
        """The family with its constants, such as theta, fixed at their estimates."""
        return self.family.fixed_at(self.constants)

    @property
    def at_boundary(self) -> bool:
        """Whether theta was estimated, and the Poisson limit is the maximum."""
        return self.constants.get(DISPERSION) == np.inf and self.family.estimates_theta

    @property
    def has_smooths(self) -> bool:
        return bool(self.effects and self.effects.smooths)

    @property
    def ranks(self) -> dict[str, int]:
        """The number of columns in each design, and of absorbed effects, that are not aliased."""
        ranks = {name: basis.rank for name, basis in self.problem.bases.items()}
        for name, separation in self.problem.separations.items():
            ranks[name] += len(separation.directions)
        screening = self.problem.screening
        return ranks | {ABSORBED: screening.rank} if screening else ranks

    @property
    def df_resid(self) -> float:
        """`nobs` less the number of coefficients that are not aliased."""
        return self.nobs - sum(self.ranks.values())

    @property
    def fitted_rank(self) -> int:
        """The number of coefficients and absorbed effects that the rows of `problem` determine."""
        absorbed = self.problem.screening.span.rank if self.problem.screening else 0
        return sum(basis.rank for basis in self.problem.bases.values()) + absorbed

    @property
    def n_params(self) -> int:
        """The number of estimated parameters, as AIC counts them."""
        terms, constants = self.problem.terms, self.constants.keys() - self.family.fixed.keys()
        scales = terms.n_scales - len(terms.held) if terms else 0
        return sum(self.ranks.values()) + len(constants) + scales

    @cached_property
    def free(self) -> Floats:
        """A basis of the directions of `params` that are not fixed, flat or on a boundary."""
        is_held = np.zeros(self.layout.size, dtype=bool)
        if self.effects and self.problem.terms and (scales := self.layout.slices.get(SCALES)):
            is_held[scales] = self.effects.scaling.at_boundary()
            is_held[scales][list(self.problem.terms.held)] = True
        if self.plateau:
            firm = self.plateau.firm
            return firm @ null_space(firm[is_held]) * ~is_held[:, None] if is_held.any() else firm
        if self.at_boundary or DISPERSION in self.family.fixed:
            is_held[self.layout.log_theta] = True
        if self.edge:
            theta = np.eye(int(self.layout.has_theta))[:, ~is_held[self.layout.beta.stop :]]
            return np.asarray(block_diag(self.edge.subspace, theta))
        return np.eye(self.layout.size)[:, ~is_held]

    def pins(self, gradients: Floats) -> Mask:
        """Tell which functions of `params` have no freedom left once some means are zero."""
        if not self.edge:
            return np.zeros(len(gradients), dtype=bool)
        in_beta, in_theta = np.hsplit(gradients, [self.layout.beta.stop])
        return np.asarray(self.edge.pins(in_beta) & ~in_theta.any(axis=1))

    def jacobian(self, name: str) -> Floats:
        """Return the derivative of a predictor's design coefficients in `params`."""
        basis = self.problem.bases[name]
        jacobian = np.zeros((len(basis.kept), self.layout.size))
        jacobian[:, self.layout.slices[name]] = basis.transform
        return jacobian

    @property
    def start(self) -> dict[str, Floats]:
        """Finite design coefficients, and constants, that give the fitted rows their predictors."""
        start = {name: self.params[part] for name, part in self.layout.slices.items()}
        return start | {n: basis.transform @ start[n] for n, basis in self.problem.bases.items()}

    def is_separated(self, name: str) -> Mask:
        """Tell which of a predictor's design coefficients have no finite estimate."""
        is_open: Mask = self.runaway(name) != 0
        if separation := self.problem.separations.get(name):
            is_open |= separation.directions.any(axis=0)
        return is_open

    def runaway(self, name: str) -> Floats:
        """Return 0 for each finite estimate of a predictor, and its limit for any other."""
        basis = self.problem.bases.get(name)
        if not self.plateau:
            return np.zeros(len(basis.kept) if basis else 1)
        own = np.eye(self.layout.size)[self.layout.slices[name]]
        return self.plateau.limits(self.jacobian(name) if basis else own)

    def coefficients(self, name: str) -> Floats:
        """Return a predictor's design coefficients: NaN if aliased, and not finite if separated."""
        basis = self.problem.bases[name]
        values = self.params[self.layout.slices[name]]
        if not basis.is_plain:
            values = np.where(basis.kept, basis.transform @ values, np.nan)
        if self.plateau:
            values = values + self.runaway(name)
        if separation := self.problem.separations.get(name):
            limits = separation.coefficient_limits
            return np.where(limits == 0, values, limits)
        return values

    def under(self, information: str) -> Estimate:
        """Return the estimate with its "observed" or its "expected" information."""
        if information == "observed":
            return self
        return self.weighted_by(self.family.expected_information)

    def weighted_by(self, row_weights: RowWeights) -> Estimate:
        """Return the estimate with the information of a least squares fit with such weights.

        The mean's coefficients are taken as orthogonal to the other parameters. Their information
        has no closed form, so as in R it stays the observed one.
        """

        def weights(block: Block) -> Floats:
            eta = self.layout.predictors(block, self.params[None])
            return np.asarray(block.weighted(row_weights(eta)))

        problem, effects, information = self.problem, self.effects, self.information.copy()
        with np.errstate(all="ignore"):
            if effects:
                if problem.terms and not (problem.terms.are_integrated or self.correction):
                    # As it is with dummies.
                    given = RowLikelihood(self.family, problem.rows, self.layout)
                    information = given.expand(self.params[None]).information[0]
                rows = problem.rows.collect("effects")
                effects, gram = effects.weighted(rows, weights(rows)[0], problem.screening)
                problem = _given(problem, effects) if problem.screening else problem
            else:
                gram = problem.rows.reduce(lambda b: b.matrices[MEAN].gram(weights(b))[0])
        beta = self.layout.slices[MEAN]
        information[beta], information[:, beta] = 0, 0
        information[beta, beta] = gram
        return replace(self, problem=problem, information=information, effects=effects)

    def scores(self, block: Block, inflation: Floats | None = None) -> Matrix:
        """Return the unweighted score in `params` of each of some rows with the user's columns.

        An `inflation` multiplies each row's score in the mean's predictor.
        """
        by_predictor = self.predictor_scores(block, inflation)
        direct = row_scores(self.layout, self.working(block), by_predictor)
        if not self.effects:
            return direct
        scores = self.effects.scores(block, direct, by_predictor)
        if self.effects.random:  # A row that was set aside has no share in its group's score.
            return Matrix(scores.dense * (self.predictors(block)[MEAN] != -np.inf))
        return scores

    def predictor_scores(self, block: Block, inflation: Floats | None = None) -> dict[str, Floats]:
        """Return the same rows' scores in each predictor."""
        eta = self.predictors(block)
        if MEAN in self.family.blind_to_zeros:  # A zero has a score, whatever its mean.
            eta[MEAN] = np.where(block.y > 0, eta[MEAN], 0.0)
        return predictor_scores(self.family, block, eta, inflation)

    def working(self, block: Block) -> Block:
        """Return rows that have the user's columns with the working ones, and any effects added."""
        block = in_bases(self.problem.bases, block)
        return self.effects.working(block) if self.effects else block

    def predictors(self, block: Block) -> dict[str, Floats]:
        """Return the linear predictors of any rows that have the user's columns.

        As in R, an aliased column counts for nothing. Under separation a predictor is infinite,
        or NaN where the data do not settle its limit.
        """
        eta = self.layout.predictors(in_bases(self.problem.bases, block), self.params[None])
        if self.effects:
            eta |= {name: eta[name] + added for name, added in self.effects.offsets(block).items()}
        if self.effects and self.effects.absorbed:
            is_absent = eta[MEAN] == -np.inf
            eta[MEAN] = np.where(is_absent, -np.inf, eta[MEAN] + self.effects.limits(block))
            return eta
        for name, separation in self.problem.separations.items():
            eta[name] = eta[name] + separation.limits(block.matrices[name])
        if self.edge:
            eta[MEAN] = np.where(abs(eta[MEAN]) < self.edge.rounding, 0.0, eta[MEAN])
        return eta

    def redrawn(self, rng: np.random.Generator) -> Estimate:
        """Return the estimate with any random effects drawn afresh, to simulate from."""
        return replace(self, effects=self.effects.drawn(rng)) if self.effects else self

    def refit(
        self,
        data: Blocks,
        *,
        family: Family | None = None,
        start: Mapping[str, Floats] | None = None,
        terms: Terms | None = None,
    ) -> Estimate:
        """Fit the same kind of model to other rows or columns."""
        family, terms = family or self.family, terms or self.problem.terms
        return estimate(family, data, self.problem.stop, start, terms)

    def with_criterion(self, method: str, quadrature: int | None = None) -> Estimate:
        """Fit the same model by another method, or with another number of quadrature nodes."""
        assert self.problem.terms is not None
        terms = replace(self.problem.terms, method=method, quadrature=quadrature)
        is_plain = not terms.members and method == "ml"
        return estimate(
            self.family, self.data, self.problem.stop, None, None if is_plain else terms
        )
