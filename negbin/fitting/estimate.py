"""A finished fit, and the function that makes one."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
from scipy.linalg import block_diag

from negbin.families import DISPERSION, MEAN, Family
from negbin.fitting.fit import fit
from negbin.fitting.likelihood import Layout, constant_loglik
from negbin.fitting.problem import Problem
from negbin.fitting.rows import Block, Blocks, is_informative
from negbin.fitting.safeguards.basis import in_bases
from negbin.fitting.safeguards.bounded import Edge
from negbin.fitting.safeguards.plateau import Plateau
from negbin.fitting.scores import RowWeights, row_scores, weighted_information
from negbin.fitting.solver import Iterate, Solution, Stop
from negbin.matrix import Floats, Mask, Matrix
from negbin.parallel import cached_property, single_threaded_blas


def estimate(
    family: Family, data: Blocks, stop: Stop, start: Mapping[str, Floats] | None = None
) -> Estimate:
    """Find the maximum likelihood estimate for one response.

    `start` may hold, for any predictor, coefficients of its design or its constant value.
    """
    with np.errstate(all="ignore"), single_threaded_blas():
        problem = Problem.from_blocks(family, data, stop)
        problem, best, history, edge, plateau = fit(problem, problem.start(start))
    return Estimate.at(data, problem, best, history, edge=edge, plateau=plateau)


@dataclass(frozen=True)
class Estimate:
    """The maximum of a likelihood.

    `params`, `information` and every covariance refer to the working columns of `problem`, which
    are finite and well conditioned. `coefficients` and `jacobian` lead back to the user's.

    Attributes
    ----------
    data
        Every row, with the user's columns. `problem.rows` has those that bear on the fit.
    information
        Minus the Hessian of the log-likelihood.
    varying_loglik
        The log-likelihood less the family's constant term.
    edge
        Where an identity or sqrt fit has means of exactly zero.
    plateau
        The directions in which the likelihood levels off. `params` are far out along them.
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

    has_groups: ClassVar[bool] = False
    """Whether groups have effects of their own, which are not among `params`."""

    @classmethod
    def at(
        cls, data: Blocks, problem: Problem, best: Solution, history: list[Iterate], **more: Any
    ) -> Self:
        """Return the estimate where the solver stopped for its one response."""
        point = best.params[0], best.information[0], float(best.loglik[0])
        outcome = bool(best.converged[0]), int(best.iterations[0]), tuple(history)
        return cls(data, problem, *point, *outcome, **more)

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

    @cached_property
    def nobs(self) -> float:
        """The number of rows with weight and exposure, each counted as often as it stands for."""

        def count(block: Block) -> float:
            return float(block.frequencies @ is_informative(block))

        total = self.data.reduce(count)
        return int(total) if total.is_integer() else total

    @property
    def constants(self) -> dict[str, float]:
        """The values of the predictors that have no design, such as log(theta)."""
        slices = self.layout.slices.items()
        return {n: float(self.params[s.start]) for n, s in slices if n not in self.problem.bases}

    @property
    def fitted_family(self) -> Family:
        """The family with its constants, such as theta, fixed at their estimates."""
        return self.family.fixed_at(self.constants)

    @property
    def at_boundary(self) -> bool:
        """Whether theta was estimated, and the Poisson limit is the maximum."""
        return self.constants.get(DISPERSION) == np.inf and self.family.estimates_theta

    @property
    def ranks(self) -> dict[str, int]:
        """The number of columns in each design that are not aliased."""
        ranks = {name: basis.rank for name, basis in self.problem.bases.items()}
        for name, separation in self.problem.separations.items():
            ranks[name] += len(separation.directions)
        return ranks

    @property
    def df_resid(self) -> float:
        """`nobs` less the number of coefficients that are not aliased."""
        return self.nobs - sum(self.ranks.values())

    @property
    def fitted_rank(self) -> int:
        """The number of coefficients that the rows of `problem` determine."""
        return sum(basis.rank for basis in self.problem.bases.values())

    @property
    def n_params(self) -> int:
        """The number of estimated parameters, as AIC counts them."""
        return sum(self.ranks.values()) + len(self.constants.keys() - self.family.fixed.keys())

    @cached_property
    def free(self) -> Floats:
        """Columns that span the directions in which `params` is uncertain."""
        if self.plateau:
            return self.plateau.firm
        theta_is_held = self.at_boundary or DISPERSION in self.family.fixed
        free = np.eye(self.layout.size)
        if self.edge:
            free = block_diag(self.edge.subspace, np.eye(int(self.layout.ends_in_theta)))
        return free[:, :-1] if theta_is_held else free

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
        """Return what a predictor's coefficients, or its constant, gain along the plateau."""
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
        """Return the estimate with the information of a least squares fit with such weights."""
        information = weighted_information(self.problem, self.params, self.information, row_weights)
        return replace(self, information=information)

    def scores(self, block: Block, inflation: Floats | None = None) -> Matrix:
        """Return the unweighted score in `params` of each of some rows with the user's columns.

        An `inflation` multiplies each row's score in the mean's predictor.
        """
        working, eta = self.working(block), self.predictors(block)
        return row_scores(self.family, self.layout, working, eta, inflation)

    def working(self, block: Block) -> Block:
        """Return rows that have the user's columns with the working ones instead."""
        return in_bases(self.problem.bases, block)

    def predictors(self, block: Block) -> dict[str, Floats]:
        """Return the linear predictors of any rows that have the user's columns.

        As in R, an aliased column counts for nothing. Under separation a predictor is infinite,
        or NaN where the data do not settle its limit.
        """
        eta = self.layout.predictors(self.working(block), self.params[None])
        for name, separation in self.problem.separations.items():
            eta[name] = eta[name] + separation.limits(block.matrices[name])
        if self.edge:
            eta[MEAN] = np.where(abs(eta[MEAN]) < self.edge.rounding, 0.0, eta[MEAN])
        return eta

    def group_gradient(self, block: Block) -> Floats | float:
        """Return what group effects add to d eta[MEAN] / d params, with shape (params, rows)."""
        return 0.0

    def group_variance(self, block: Block) -> Floats | float:
        """Return the variance of each row's group effects, were `params` known."""
        return 0.0

    def group_share(self, block: Block, name: str) -> Floats | float:
        """Return what group effects explain of the rows' products with a basis's `null`."""
        return 0.0

    def group_totals(self, block: Block, slopes: Floats) -> Floats:
        """Sum `slopes`, of shape (quantities, rows), over the rows of each group."""
        return np.zeros((len(slopes), 0))

    def group_shift(self, totals: Floats) -> Floats | float:
        """Return what group effects add to the gradient of quantities with such totals."""
        return 0.0

    def group_covariance(self, totals: Floats) -> Floats | float:
        """Return what group effects add to their covariance, were `params` known."""
        return 0.0

    def redrawn(self, rng: np.random.Generator) -> Estimate:
        """Return the estimate with any random effects drawn afresh, to simulate from."""
        return self

    def refit(
        self,
        data: Blocks,
        *,
        family: Family | None = None,
        start: Mapping[str, Floats] | None = None,
    ) -> Estimate:
        """Fit the same kind of model to other rows or columns."""
        return estimate(family or self.family, data, self.problem.stop, start)
