"""A model made ready to fit: the rows that count, on columns that the solver can trust."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from negbin.errors import DataError
from negbin.families import DISPERSION, MEAN, Family
from negbin.fitting.effects import Criterion, Screening, Terms, criterion_for, first_scales
from negbin.fitting.irls import Irls, RowLikelihood
from negbin.fitting.likelihood import SCALES, Damping, Layout, Likelihood, Penalised, Penalty
from negbin.fitting.rows import Block, Blocks, MemoryBlocks, informative_rows
from negbin.fitting.safeguards.basis import Basis, find_basis, in_bases, is_well_conditioned
from negbin.fitting.safeguards.separation import Separation, find_separation
from negbin.fitting.solver import Solution, Stop
from negbin.fitting.start import (
    PILOT_TOL,
    TOL_WITHOUT_EFFECTS,
    Moments,
    fit_pilot,
    improved_guess,
    pilot_sample,
    regressed_guess,
    rough_steps,
)
from negbin.matrix import Floats
from negbin.parallel import cached_property

# Once mu / theta is under 1e-6 in every row, no data can tell theta from infinity.
_POISSON_RATIO = 1e6
# With so few more rows than absorbed effects, the effects can bend to make another peak.
_FEW_SPARE_ROWS = 100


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
    terms, screening
        Any effects that are not among the parameters, and what the absorbed ones set aside.
    criterion
        The likelihood, while a model with `terms` is fitted. Any other's is the sum over `rows`.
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
    terms: Terms | None = None
    screening: Screening | None = None
    criterion: Criterion | None = None
    penalty: Penalty | None = None

    @classmethod
    def from_blocks(
        cls, family: Family, data: Blocks, stop: Stop, terms: Terms | None = None
    ) -> Problem:
        """Set aside the rows and columns of `data` that cannot bear on the estimates."""
        rows, screening, criterion = data.apply(informative_rows), None, None
        if not family.is_plain_count:
            rows.reduce(lambda block: family.check_counts(block.y), lambda *_: None)
        if terms and terms.absorbed:
            screening, within = Screening.from_rows(family, rows.collect("absorb="), terms.absorbed)
            rows = MemoryBlocks.from_rows(within)
        rows, bases, separations, pilot, grams = _working_rows(family, rows, data.widths)
        moments = Moments.from_blocks(rows, family.link)
        if np.count_nonzero(moments.y) < len(moments.y):
            raise DataError("no row of positive weight has a count above zero; check the weights")
        ranks = {name: basis.rank for name, basis in bases.items()}
        layout = Layout.from_widths(family, ranks, terms.n_scales if terms else 0)
        row_weight = float(moments.weight.max()) / moments.n_rows
        stop = Stop(stop.maxiter, stop.tol, moments.n_rows, row_weight)
        if terms:
            whole, basis = rows.collect("a random term"), bases[MEAN]
            n_fitted = basis.rank + (screening.span.rank if screening else 0)
            if terms.method == "modified" and whole.frequencies.sum() <= n_fitted:
                # The counts are fitted exactly, so a modified likelihood is flat in theta.
                terms = replace(terms, method="ml")
            metric = _metric(layout, grams, row_weight * pilot.n_rows)
            criterion = criterion_for(
                terms, family, whole, layout, screening=screening, basis=basis, metric=metric
            )
            tol, cuts = max(stop.tol, criterion.least_tol), criterion.most_cuts
            stop = replace(stop, tol=tol, most_cuts=cuts, is_refined=not terms.are_integrated)
        made = family, rows, bases, separations, layout, moments, stop, pilot, grams
        return cls(*made, terms, screening, criterion)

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
        return replace(
            self,
            family=family,
            rows=rows,
            moments=moments,
            pilot=rows,
            grams=grams,
            penalty=penalty,
        )

    def with_stop(self, *, tol: float) -> Problem:
        """Return the same problem, to be solved more roughly."""
        return replace(self, stop=replace(self.stop, tol=tol))

    @property
    def is_concave(self) -> bool:
        """Whether there is one peak at each theta, and no edge that is not solved exactly."""
        return self.family.is_concave and DISPERSION not in self.bases

    @property
    def has_few_rows_beside_effects(self) -> bool:
        """Whether absorbed effects leave so few rows that any peak is in doubt."""
        screening = self.screening
        return bool(screening and screening.rows.n_rows - screening.span.rank < _FEW_SPARE_ROWS)

    @cached_property
    def n_repeated_rows(self) -> float:
        """The number of `rows`, each counted as often as it stands for."""
        return self.rows.reduce(lambda block: float(block.frequencies.sum()))

    @cached_property
    def metric(self) -> Floats:
        """M, for which d'Md is the mean square by which a step d moves the predictors."""
        return _metric(self.layout, self.grams, self.stop.row_weight * self.pilot.n_rows)

    def column_maxima(self) -> Floats:
        """Return the most by which a unit of each parameter moves a predictor in the pilot's rows.

        Under a bounded link, any move of the mean's predictor may be large beside its value.
        """

        def of_block(block: Block) -> Floats:
            maxima = np.ones(self.layout.size)
            for name, matrix in block.matrices.items():
                maxima[self.layout.slices[name]] = matrix.largest_sizes()
            return maxima

        if self.family.link.is_bounded:
            return np.full(self.layout.size, np.inf)
        return self.pilot.reduce(of_block, np.maximum)

    @property
    def theta_ceiling(self) -> Floats:
        """The theta from which on the family is the Poisson one."""
        return np.asarray(_POISSON_RATIO * (1 + self.family.overdispersion(self.moments.largest)))

    def holds_theta(self, params: Floats) -> bool:
        """Tell whether one response's parameters have a theta that is given or infinite."""
        if not self.layout.has_theta:
            return False
        return DISPERSION in self.family.fixed or bool(params[self.layout.log_theta] == np.inf)

    def conditional_rows(self, params: Floats) -> Blocks:
        """Return the rows, with any effects that go with `params` among their offsets."""
        return self.criterion.conditional_rows(params) if self.criterion else self.rows

    def screened(self, solutions: Solution) -> Solution:
        """Return solutions in which any climb to where the criterion breaks down has failed."""
        return self.criterion.screened(solutions) if self.criterion else solutions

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
        if self.terms and SCALES in self.layout.slices:
            # On other rows the likelihood is that without the effects, and so without the scales.
            held = list(self.terms.held if rows is None else range(self.terms.n_scales))
            at = self.layout.slices[SCALES].start + np.array(held, dtype=np.intp)
            subspace = np.delete(np.eye(self.layout.beta.stop), at, axis=1) if held else subspace
        return Irls(
            self.likelihood(rows),
            metric,
            self.column_maxima,
            self.family.overdispersion(self.moments.typical_count),
            self.theta_ceiling,
            hold_theta or DISPERSION in self.family.fixed,
            subspace,
        )

    def start(self, given: Mapping[str, Floats] | None = None) -> Floats:
        """Return starting parameters. `given` holds some predictors' design coefficients."""
        if self.screening and self.family.predictors == (MEAN,):
            given = {MEAN: self.screening.first_coefficients, **(given or {})}
        given = {
            name: self.bases[name].working(values) if name in self.bases else values
            for name, values in (given or {}).items()
            if name in self.layout.slices
        }
        known: dict[str, Floats | float] = {**given, **self.family.fixed}
        params = np.zeros((len(self.moments.y), self.layout.size))
        if not known.keys() >= self.layout.slices.keys():
            known = {**regressed_guess(self.family, self.pilot, self.grams, self.moments), **known}
        for name, values in known.items():
            params[:, self.layout.slices[name]] = values
        if len(params) == 1 and MEAN not in given and DISPERSION not in given:
            params = self._improved(params)
        return first_scales(self.criterion, params) if self.criterion else params

    def _improved(self, params: Floats) -> Floats:
        """Bring one response's guess nearer to the maximum, by work that costs less than passes."""
        is_plain = not (self.family.link.is_bounded or self.criterion)
        if is_plain:
            params = improved_guess(self.family, self.pilot, self.layout, self.metric, params)
        if self.pilot is self.rows and SCALES not in self.layout.slices:
            return params
        of_pilot, n_sampled = self.objective(self.pilot), self.pilot.n_rows
        if is_plain and self.is_concave:
            return rough_steps(self.objective(), of_pilot, params, n_sampled, self.stop)
        tol = TOL_WITHOUT_EFFECTS if SCALES in self.layout.slices else PILOT_TOL
        pilot = fit_pilot(of_pilot, params, n_sampled, self.stop, tol)
        return pilot.params if pilot.converged[0] else params


def _metric(layout: Layout, grams: Mapping[str, Floats], total_weight: float) -> Floats:
    metric = np.eye(layout.size)
    for name, gram in grams.items():
        metric[layout.slices[name], layout.slices[name]] = gram[0] / total_weight
    return metric


def _working_rows(
    family: Family, rows: Blocks, widths: Mapping[str, int]
) -> tuple[Blocks, dict[str, Basis], dict[str, Separation], Blocks, dict[str, Floats]]:
    """Leave out aliased columns and separated rows. Return the fields of `Problem` that say so."""
    pilot, grams, is_regular = _pilot_and_grams(family, rows, widths)
    if is_regular:
        return rows, {name: Basis.plain(width) for name, width in widths.items()}, {}, pilot, grams
    bases, separations = _bases(family, rows), {}
    if not family.link.is_bounded and (separation := find_separation(rows, bases[MEAN])):
        rows = rows.apply(partial(_unseparated_rows, separation))
        bases, separations = _bases(family, rows), {MEAN: separation}
    rows = rows.apply(partial(in_bases, bases))
    pilot, grams, _ = _pilot_and_grams(family, rows, widths)
    return rows, bases, separations, pilot, grams


def _bases(family: Family, rows: Blocks) -> dict[str, Basis]:
    """Find a basis for each design, on the rows that bear on its predictor."""
    positive = rows.apply(lambda block: block.where(block.y[0] > 0))
    return {
        name: find_basis(positive if name in family.blind_to_zeros else rows, name)
        for name in rows.widths
    }


def _unseparated_rows(separation: Separation, block: Block) -> Block:
    return block.where(~separation.touches(block.matrices[MEAN]))


def _pilot_and_grams(
    family: Family, rows: Blocks, widths: Mapping[str, int]
) -> tuple[Blocks, dict[str, Floats], bool]:
    """Return pilot rows, their Gram matrices, and whether the design is plainly regular.

    If the rows with y > 0 have full rank, no column is aliased and no row is separated. That
    holds for all the rows if it holds for a sample of them.
    """
    # A column of these predictors can be separated, or aliased, by where the zeros are.
    need_counts = [n for n in widths if n == MEAN or n in family.blind_to_zeros]

    def of_block(block: Block) -> tuple[Floats, ...]:
        every = block.row_weights
        positive = every if family.link.is_bounded else block.weighted(np.sign(block.y))
        of_all = (block.matrices[name].gram(every) for name in widths)
        return *of_all, *(block.matrices[name].gram(positive) for name in need_counts)

    sample = pilot_sample(rows, sum(widths.values()))
    for pilot in (sample, rows) if sample else (rows,):
        sums = pilot.reduce(of_block)
        grams = dict(zip(widths, sums, strict=False))
        tested = grams | dict(zip(need_counts, sums[len(widths) :], strict=True))
        if is_regular := all(map(is_well_conditioned, tested.values())):
            break
    return pilot, grams, is_regular
