"""A model made ready to fit: the rows that count, on columns that the solver can trust."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from negbin.errors import DataError
from negbin.families import DISPERSION, MEAN, Family, Link
from negbin.families.arrays import Array
from negbin.fitting.irls import Irls, RowLikelihood, solve_uphill
from negbin.fitting.likelihood import Criterion, Damping, Layout, Likelihood, Penalised, Penalty
from negbin.fitting.rows import Block, Blocks, add, informative_rows
from negbin.fitting.safeguards.basis import Basis, find_basis, in_bases, is_well_conditioned
from negbin.fitting.safeguards.separation import Separation, find_separation
from negbin.fitting.solver import Stop, maximize
from negbin.matrix import Floats
from negbin.parallel import cached_property

# Keeps the square of an exposure finite, whatever the offset.
_LARGEST_OFFSET = 300.0
# Once mu / theta is under 1e-6 in every row, no data can tell theta from infinity.
_POISSON_RATIO = 1e6
# Outside these bounds, moments about a common rate say little about the fitted theta.
_FIRST_ALPHA = (0.01, 4.0)
# The share of the overdispersion that covariates typically leave.
_UNEXPLAINED = 2 / 3


def exposure(block: Block, link: Link) -> Array:
    """Return what the means are proportional to before any covariate is known."""
    if link.is_bounded or MEAN not in block.offsets:
        return None
    return np.exp(np.clip(block.offsets[MEAN], -_LARGEST_OFFSET, _LARGEST_OFFSET))


class Moments(NamedTuple):
    """Weighted sums of the counts y and the exposures e, with one entry for each response."""

    largest: Floats
    n_rows: int
    weight: Floats
    y: Floats
    yy: Floats
    e: Floats
    ye: Floats
    ee: Floats

    @classmethod
    def from_blocks(cls, blocks: Blocks, link: Link) -> Moments:
        """Count the rows, in one pass."""
        return blocks.reduce(lambda block: cls._from_block(block, link), cls._merged)

    @classmethod
    def _from_block(cls, block: Block, link: Link) -> Moments:
        counts, e = block.tally, exposure(block, link)
        weight = counts.total(np.ones_like(counts.y))
        total, squares = counts.total(counts.y), counts.total(counts.y * counts.y)
        exposures = (
            (weight, total, weight) if e is None else map(block.total, (e, block.y * e, e * e))
        )
        return cls(block.y.max(-1, initial=0), block.n_rows, weight, total, squares, *exposures)

    def _merged(self, other: Moments) -> Moments:
        return Moments(np.maximum(self.largest, other.largest), *add(self[1:], other[1:]))

    @property
    def rate(self) -> Floats:
        """The count for each unit of exposure."""
        return self.y / self.e

    @property
    def typical_count(self) -> Floats:
        """The mean count, as the counted events see it."""
        return self.yy / self.y

    @property
    def theta_ceiling(self) -> Floats:
        """The theta from which on NB2 is the Poisson model."""
        return _POISSON_RATIO * (1 + self.largest)

    @property
    def first_theta(self) -> Floats:
        """A rough moment estimate, made without the covariates."""
        rate = self.rate
        alpha = (self.yy - 2 * rate * self.ye - self.y) / (rate * rate * self.ee) + 1
        alpha = np.fmin(np.fmax(_UNEXPLAINED * alpha, _FIRST_ALPHA[0]), _FIRST_ALPHA[1])
        return np.asarray(1 / alpha)


# A pilot fit to a sample saves two or three full passes, for the price of a third of one.
_PILOT_SHARE = 1 / 20
_PILOT_ROWS = 2_000
_PILOT_ROWS_A_COLUMN = 50
_LARGEST_PILOT_SHARE = 1 / 6
_PILOT_STEPS = 20
_PILOT_TOL = 1e-2


@dataclass(frozen=True)
class Problem:
    """What the solver is given.

    Attributes
    ----------
    rows
        The rows that bear on the fit, with the working columns of `bases`.
    bases
        A basis for each predictor that has a design.
    separations
        For each predictor that has separated rows, how they are separated.
    pilot
        A sample of `rows` to start from, or all of them.
    grams
        X'WX of each predictor's working columns, on the pilot's rows.
    criterion
        The likelihood, in a model with effects. Any other model's is the sum over `rows`.
    penalty
        What is added to the likelihood.
    """

    family: Family
    rows: Blocks
    bases: Mapping[str, Basis]
    separations: Mapping[str, Separation]
    layout: Layout
    moments: Moments
    stop: Stop
    pilot: Blocks
    grams: Mapping[str, Floats]
    criterion: Criterion | None = None
    penalty: Penalty | None = None

    @classmethod
    def from_blocks(cls, family: Family, data: Blocks, stop: Stop) -> Problem:
        """Set aside the rows and columns of `data` that cannot bear on the estimates."""
        rows, widths = data.apply(informative_rows), data.widths
        if not family.is_plain_count:
            rows.reduce(lambda block: family.check_counts(block.y), lambda *_: None)
        pilot, grams, is_regular = _survey(family, rows, widths)
        bases = {name: Basis.plain(width) for name, width in widths.items()}
        separations: dict[str, Separation] = {}
        if not is_regular:
            bases = _bases(family, rows)
            separation = None if family.link.is_bounded else find_separation(rows, bases[MEAN])
            if separation:
                separations[MEAN] = separation
                rows = rows.apply(partial(_unseparated_rows, separation))
                bases = _bases(family, rows)
            rows = rows.apply(partial(in_bases, bases))
            pilot, grams, _ = _survey(family, rows, widths)
        moments = Moments.from_blocks(rows, family.link)
        if not moments.y.all():
            raise DataError("no row of positive weight has a count above zero; check the weights")
        layout = Layout.from_widths(family, {name: basis.rank for name, basis in bases.items()})
        stop = Stop(stop.maxiter, stop.tol, moments.n_rows, moments.weight.max() / moments.n_rows)
        return cls(family, rows, bases, separations, layout, moments, stop, pilot, grams)

    def with_responses(
        self,
        rows: Blocks,
        *,
        family: Family | None = None,
        penalty: Penalty | None = None,
        grams: Mapping[str, Floats] | None = None,
    ) -> Problem:
        """Return the same design with a batch of other counts, weights or offsets.

        `rows` have this problem's working columns, and a leading axis of responses. No column or
        row is set aside again, so a response that is separated ends with parameters far out, at
        the supremum of its likelihood. Where the weights differ among the responses, `start`
        needs their `grams`.
        """
        family = family or self.family
        if grams is None:
            share = rows.n_rows / self.pilot.n_rows
            grams = {name: share * gram for name, gram in self.grams.items()}
        moments = Moments.from_blocks(rows, family.link)
        moments = moments._replace(weight=np.broadcast_to(moments.weight, moments.y.shape))
        return replace(
            self,
            family=family,
            rows=rows,
            moments=moments,
            pilot=rows,
            grams=grams,
            penalty=penalty,
        )

    @property
    def is_concave(self) -> bool:
        """Whether there is one peak at each theta, and no edge that is not solved exactly."""
        return self.family.is_concave and DISPERSION not in self.bases

    @cached_property
    def n_repeated_rows(self) -> float:
        """The number of `rows`, each counted as often as it stands for."""
        return self.rows.reduce(lambda block: float(block.frequencies.sum()))

    @cached_property
    def metric(self) -> Floats:
        """M, for which d'Md is the mean square by which a step d moves the predictors."""
        metric = np.eye(self.layout.size)
        for name, gram in self.grams.items():
            part = self.layout.slices[name]
            metric[part, part] = gram[0] / (self.stop.row_weight * self.pilot.n_rows)
        return metric

    @property
    def theta_ceiling(self) -> Floats:
        """The theta from which on the family is the Poisson one."""
        largest = self.family.overdispersion(self.moments.largest)
        return self.moments._replace(largest=largest).theta_ceiling

    def holds_theta(self, params: Floats) -> bool:
        """Tell whether one response's parameters have a theta that is given or infinite."""
        if not self.layout.has_theta:
            return False
        return DISPERSION in self.family.fixed or bool(params[self.layout.log_theta] == np.inf)

    def conditional_rows(self, params: Floats) -> Blocks:
        """Return the rows, with any effects that go with `params` among their offsets."""
        return self.criterion.conditional_rows(params) if self.criterion else self.rows

    def likelihood(self, rows: Blocks | None = None) -> Likelihood:
        """Return what is maximised: on this problem's rows, or on others with the same columns."""
        likelihood: Likelihood = RowLikelihood(self.family, rows or self.rows, self.layout)
        if self.criterion and rows is None:
            likelihood = self.criterion
        if self.penalty:
            likelihood = Penalised(likelihood, self.penalty)
        if names := set(self.family.predictors) - {*self.bases, DISPERSION}:
            constants = [self.layout.slices[name].start for name in names]
            column_sizes = np.sqrt(self.metric.diagonal()[self.layout.beta])
            likelihood = Penalised(likelihood, Damping(constants, column_sizes))
        return likelihood

    def objective(
        self,
        rows: Blocks | None = None,
        *,
        hold_theta: bool = False,
        subspace: Floats | None = None,
    ) -> Irls:
        """Return the `likelihood` with the steps that climb it. `Irls` describes the keywords."""
        metric = self.metric.copy()
        if self.layout.has_theta:
            metric[self.layout.log_theta] = 0
        if self.family.link.is_bounded:
            metric[self.layout.slices[MEAN]] = 0
        return Irls(
            self.likelihood(rows),
            metric,
            self.family.overdispersion(self.moments.typical_count),
            self.theta_ceiling,
            hold_theta or DISPERSION in self.family.fixed,
            subspace,
        )

    def start(self, given: Mapping[str, Floats] | None = None) -> Floats:
        """Return starting parameters. `given` holds some predictors' design coefficients."""
        given = {
            name: self.bases[name].working(values) if name in self.bases else values
            for name, values in (given or {}).items()
            if name in self.layout.slices
        }
        known: dict[str, Floats | float] = {**given, **self.family.fixed}
        params = np.zeros((len(self.moments.y), self.layout.size))
        guess = {} if known.keys() >= self.layout.slices.keys() else self._regressed_guess()
        for name, values in (guess | known).items():
            params[:, self.layout.slices[name]] = values
        if MEAN in given or self.pilot is self.rows:
            return params
        stop = Stop(_PILOT_STEPS, _PILOT_TOL, self.pilot.n_rows, self.stop.row_weight)
        pilot = maximize(self.objective(self.pilot), params, stop)
        return np.where(pilot.converged[:, None], pilot.params, params)

    def _regressed_guess(self) -> dict[str, Floats]:
        """Regress the family's first guess of each predictor on its design."""
        rate, theta = self.moments.rate[:, None], self.moments.first_theta[:, None]

        def projections(block: Block) -> dict[str, Floats]:
            e = exposure(block, self.family.link)
            guess = self.family.first_guess(block.y, rate if e is None else rate * e, theta)
            sums = {}
            for name, values in guess.items():
                if name in block.matrices:
                    target = values - block.offsets.get(name, 0 * block.y)
                    values = block.matrices[name].project(block.weighted(target))
                sums[name] = values
            return sums

        def combine(left: dict[str, Floats], right: dict[str, Floats]) -> dict[str, Floats]:
            return left | {name: left[name] + right[name] for name in self.grams if name in left}

        return {
            name: solve_uphill(self.grams[name], sums[..., None])[..., 0]
            if name in self.grams
            else sums
            for name, sums in self.pilot.reduce(projections, combine).items()
        }


def _bases(family: Family, rows: Blocks) -> dict[str, Basis]:
    """Find a basis for each design, on the rows that bear on its predictor."""
    positive = rows.apply(lambda block: block.where(block.y[0] > 0))
    return {
        name: find_basis(positive if name in family.blind_to_zeros else rows, name)
        for name in rows.widths
    }


def _unseparated_rows(separation: Separation, block: Block) -> Block:
    return block.where(~separation.touches(block.matrices[MEAN]))


def _survey(
    family: Family, rows: Blocks, widths: Mapping[str, int]
) -> tuple[Blocks, dict[str, Floats], bool]:
    """Return pilot rows, their Gram matrices, and whether the design is plainly regular.

    If the rows with y > 0 have full rank, no column is aliased and no row is separated. That
    holds for all the rows if it holds for a sample of them.
    """
    hang_on_counts = [n for n in widths if n == MEAN or n in family.blind_to_zeros]

    def of_block(block: Block) -> tuple[Floats, ...]:

        every = block.row_weights
        positive = every if family.link.is_bounded else block.weighted(block.y > 0)
        of_all = (block.matrices[name].gram(every) for name in widths)
        return *of_all, *(block.matrices[name].gram(positive) for name in hang_on_counts)

    size = max(_PILOT_SHARE * rows.n_rows, _PILOT_ROWS, _PILOT_ROWS_A_COLUMN * sum(widths.values()))
    samples = [rows.sample(int(size))] if size <= _LARGEST_PILOT_SHARE * rows.n_rows else []
    for pilot in (*samples, rows):
        sums = pilot.reduce(of_block)
        grams = dict(zip(widths, sums, strict=False))
        tested = grams | dict(zip(hang_on_counts, sums[len(widths) :], strict=True))
        if is_regular := all(is_well_conditioned(gram).all() for gram in tested.values()):
            break
    return pilot, grams, is_regular
