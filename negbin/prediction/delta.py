"""The delta method: from the covariance of the parameters to that of what they predict."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations_with_replacement
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from negbin.families import MEAN, Predictors
from negbin.fitting import NEGLIGIBLE, SCALES, Block, Estimate, consecutive
from negbin.inference.fitted import Fitted, effect_errors, informed_estimate
from negbin.inference.group_errors import GroupErrors
from negbin.inference.leverage import row_products
from negbin.inference.wald import errors_from, variances
from negbin.matrix import Floats, Indices, Mask, Matrix, compact
from negbin.parallel import cached_property
from negbin.prediction.quantities import Estimand, Scale
from negbin.prediction.unknown_groups import SPREADS, predictors, spread_gradient

# x'd counts as zero below this share of the terms that were summed to give it, as in emmeans.
_CANCELLED = 1e-8
# Two cells agree in a column if they differ by no more than rounding in an average.
_ROUNDING = 1e-12
# The columns of `DeltaMethod.sums` that stand before the derivatives.
_SUMS = 4

Pairs: TypeAlias = dict[tuple[str, str], Floats]


class Linearised(NamedTuple):
    """Some functions of the parameters, to first order. Every field has a row for each.

    Attributes
    ----------
    gradient, totals
        The derivatives in the working parameters, and in the effects of any groups.
    columns
        The derivatives in the coefficients, where some of those are aliased or separated; or else
        no columns. A difference may be determined although its two sides are not, so `value`
        leaves out what such coefficients do, and `DeltaMethod.limits` puts it in.
    """

    value: Floats
    gradient: Floats
    totals: Floats
    columns: Floats

    @classmethod
    def from_gradient(cls, value: Floats, gradient: Floats) -> Linearised:
        """Return functions of the parameters alone."""
        return cls(value, gradient, gradient[:, :0], gradient[:, :0])

    def combined(self, weights: Any) -> Linearised:
        """Return the weighted sums that the rows of `weights` describe."""
        value, gradient, totals, columns = (weights @ field for field in self)
        if columns.size:
            columns[abs(columns) <= _ROUNDING * (abs(weights) @ abs(self.columns))] = 0.0
        return Linearised(value, gradient, totals, columns)

    def take(self, rows: Indices | slice) -> Linearised:
        """Return some of the functions."""
        return Linearised(*(field[rows] for field in self))


class Scenario(NamedTuple):
    """Rows with their linear predictors, perhaps after some variables were set to other values.

    Attributes
    ----------
    changes
        For a predictor, which columns of its design in `block` have moved, and by how much.
    is_inestimable
        Which rows were moved to where the prediction depends on what is aliased.
    """

    block: Block
    eta: Predictors
    changes: Mapping[str, tuple[Mask, Matrix]] = {}
    is_inestimable: Mask | None = None


class RowFunction(NamedTuple):
    """A value for each row, with its slopes in the predictors of each scenario that it rests on.

    A prediction rests on one scenario, and an effect on two.

    Attributes
    ----------
    coarse
        For a slope that might be a jump, the same slope over a longer step.
    """

    value: Floats
    parts: tuple[tuple[Scenario, Predictors], ...]
    coarse: Floats | None = None

    @classmethod
    def from_quantity(
        cls, quantity: Estimand, move: Scenario, factor: Floats | float = 1.0
    ) -> RowFunction:
        """Return what the rows predict, times a factor."""
        factors = np.full((1, move.block.n_rows), factor)
        slopes = {name: factors * values for name, values in quantity.slopes(move.eta).items()}
        return cls((factors * quantity.value(move.eta))[0], ((move, slopes),))

    def plus(self, other: RowFunction) -> RowFunction:
        """Return the sum of two functions of the same rows."""
        return RowFunction(self.value + other.value, self.parts + other.parts)

    @property
    def checks(self) -> tuple[Floats | float, Floats | float]:
        """How many of its scenarios are inestimable in each row, and how far off `coarse` is."""
        count: Any = sum(m.is_inestimable for m, _ in self.parts if m.is_inestimable is not None)
        return count, 0.0 if self.coarse is None else self.coarse - self.value


class Averages(NamedTuple):
    """Means of `RowFunction`s over some rows, and of their `checks`."""

    functions: Linearised
    inestimable: Floats
    jumps: Floats


@dataclass(frozen=True)
class DeltaMethod:
    """The errors of a fit's predictions, under its covariance."""

    fit: Fitted
    estimate: Estimate

    @classmethod
    def from_fit(cls, fit: Fitted) -> DeltaMethod:
        """Let the effects of any groups follow the parameters as the chosen information says."""
        _ = fit.covariance  # It is found here, not by each of the blocks.
        return cls(fit, informed_estimate(fit) if fit.estimate.effects else fit.estimate)

    def covariance(self, functions: Linearised) -> Floats:
        """Return the covariance matrix of some functions."""
        gradient, matrix = functions.gradient, self.fit.covariance.matrix
        extra = self._groups.covariance(functions.totals, gradient) if functions.totals.size else 0
        rows = compact(gradient)
        return np.asarray(rows @ matrix @ rows.T + extra)

    def df(self, gradient: Floats, errors: Floats) -> Floats:
        """Return the degrees of freedom of functions with these gradients and standard errors."""
        return self.fit.covariance.df(np.nan_to_num(gradient), errors)

    def pins(self, gradient: Floats) -> Mask:
        """Tell which functions means of zero leave no freedom, and so no standard error."""
        return self.estimate.pins(gradient)

    def limits(self, functions: Linearised, scale: Scale) -> Floats:
        """Return what to add to each value: 0, an infinity, or NaN where it is undetermined."""
        estimate, found = self.estimate, np.zeros(len(functions.value))
        if estimate.plateau and scale.is_unbounded:
            runs = np.linalg.norm(functions.gradient @ estimate.plateau.flat, axis=1) > NEGLIGIBLE
            found[runs] = estimate.plateau.limits(functions.gradient[runs])
        if functions.columns.size:
            is_known = np.isfinite(functions.columns).all(axis=1)
            specs = self.fit.model.specs
            for name, part in zip(
                specs, consecutive(s.n_columns for s in specs.values()), strict=True
            ):
                rows = Matrix(np.where(is_known, functions.columns[:, part].T, 0.0))
                limits = _separated_limits(estimate, name, rows)
                found += np.where(
                    (limits == 0) & _leaves_span(estimate, name, rows), np.nan, limits
                )
        return found

    def sums(
        self,
        base: Block,
        functions: Iterable[RowFunction],
        count: int,
        weights: Floats,
        groups: Sequence[slice] = (slice(0, None),),
    ) -> Floats:
        """Sum `count` functions over each group of some rows, which most share with `base`.

        The result has shape (groups, functions, columns), and adds up over parts of the rows.
        Its columns are the weight, the value, the `checks`, and the derivatives in the parameters
        and in any effects. The shared design is multiplied once, for all the functions together.
        """
        effects, size = self.estimate.effects, self.estimate.layout.size
        found = np.zeros((len(groups), count, _SUMS + size + (len(effects.u) if effects else 0)))
        if not base.n_rows:
            return found
        shared: dict[str, Floats] = defaultdict(lambda: np.zeros((count, base.n_rows)))
        moved: dict[str, Floats] = {}  # The derivatives in a design's coefficients.
        starts, derivatives = [at.start for at in groups], found[..., _SUMS:]
        found[..., 0] = np.add.reduceat(weights, starts)[:, None]
        for index, function in enumerate(functions):
            for column, values in enumerate((function.value, *function.checks), 1):
                if isinstance(values, np.ndarray):
                    found[:, index, column] = np.add.reduceat(weights * values, starts)
            for move, unweighted in function.parts:
                slopes = {name: weights * values for name, values in unweighted.items()}
                if move.block is base:
                    for name, values in slopes.items():
                        shared[name][index] += values[0]
                else:
                    self._add_derivatives(derivatives[:, index, None], move.block, slopes, groups)
                for name in move.changes.keys() & slopes.keys():
                    chosen, change = move.changes[name]
                    if name not in moved:
                        moved[name] = np.zeros((len(groups), count, len(chosen)))
                    moved[name][:, index, chosen] += _projected(change, slopes[name], groups)[:, 0]
        for name, in_coefficients in moved.items():
            in_params = np.concatenate(in_coefficients) @ compact(self._jacobians[name])
            derivatives[..., :size] += in_params.reshape(len(groups), count, size)
        if shared:
            self._add_derivatives(derivatives, base, shared, groups)
        return found

    def averages(self, sums: Floats) -> Averages:
        """Divide `sums` by their weights. The result runs through their second axis first."""
        means = (sums / sums[..., :1]).reshape(-1, sums.shape[-1])
        _, value, inestimable, jumps = means[:, :_SUMS].T
        gradient, totals = np.hsplit(means[:, _SUMS:], [self.estimate.layout.size])
        if effects := self.estimate.effects:
            gradient = gradient + effects.shift(totals)
        return Averages(Linearised(value, gradient, totals, gradient[:, :0]), inestimable, jumps)

    def each_row(self, quantity: Estimand, block: Block) -> Linearised:
        """Return a quantity for each of a few rows, such as the cells of a grid."""
        estimate, eta = self.estimate, predictors(self.estimate, block)
        if MEAN in estimate.problem.separations:
            finite = estimate.layout.predictors(estimate.working(block), estimate.params[None])
            eta[MEAN] = np.where(np.isfinite(eta[MEAN]), eta[MEAN], finite[MEAN])
        function = RowFunction.from_quantity(quantity, Scenario(block, eta))
        ((_, slopes),) = function.parts
        gradient = self.row_gradients(function)
        totals = columns = gradient[:, :0]
        if estimate.effects:
            totals = estimate.effects.totals(block, {n: np.diag(v[0]) for n, v in slopes.items()})
        if not is_regular(estimate):
            designs = ((name, block.matrices[name].to_numpy()) for name in self.fit.model.slices)
            columns = np.hstack([np.transpose(slopes.get(name, 0.0)) * x for name, x in designs])
        return Linearised(function.value, gradient, totals, columns)

    def row_gradients(self, function: RowFunction) -> Floats:
        """Return the derivatives in the parameters, with shape (rows, parameters)."""
        gradient = np.zeros((len(function.value), self.estimate.layout.size))
        for move, slopes in function.parts:
            working = self.estimate.working(move.block)
            for name, values in slopes.items():
                for matrix, at in self._gradient_parts(move.block, working, name):
                    gradient[:, at] += values.T * matrix.to_numpy()
                if name in move.changes:
                    chosen, change = move.changes[name]
                    gradient += (values * change.predict(self._jacobians[name][chosen].T)).T
        return gradient

    def row_errors(self, function: RowFunction) -> tuple[Floats, Floats]:
        """Return the standard error of a function in each row, and its degrees of freedom."""
        gradient, block = self.row_gradients(function), function.parts[0][0].block
        squares = variances(gradient, self._among_params)
        if effects := self.estimate.effects:
            # Each term's columns become the function's derivatives in that term's effects.
            terms = []
            for index, term in enumerate(effects.terms):
                columns = np.zeros((term.width, block.n_rows))
                for move, slopes in function.parts:
                    own = move.block.terms[index].columns
                    columns += slopes.get(term.predictor, 0.0) * (1.0 if own is None else own)
                terms.append(block.terms[index]._replace(columns=columns))
            block, ones = replace(block, terms=tuple(terms)), dict.fromkeys(effects.predictors, 1.0)
            squares += _variances(ones, self._groups.covariances(block, ones), block)[0]
            for cross in self._groups.with_params(block, ones).values():
                squares += 2 * np.vecdot(gradient, cross)
        return (errors := errors_from(squares)), self.df(gradient, errors)

    def prediction_errors(self, function: RowFunction, covariances: Pairs) -> Floats:
        """Return the standard error of each row's prediction; NaN where it is at an edge.

        It needs only the `predictor_covariances`, so a sparse design stays sparse.
        """
        (((block, eta, *_), slopes),) = function.parts
        errors = np.sqrt(_variances(slopes, covariances, block))
        if MEAN in slopes and not (is_finite := np.isfinite(eta[MEAN])).all():
            errors = np.where(is_finite | (block.offsets.get(MEAN, 0) == -np.inf), errors, np.nan)
        if plateau := self.estimate.plateau:
            along, across = (
                _variances(slopes, self._products(block, slopes, span @ span.T), block)
                for span in (plateau.flat, plateau.firm)
            )
            errors = np.where(along > NEGLIGIBLE**2 * across, np.nan, errors)
        return np.where(np.isnan(function.value), np.nan, errors[0])

    def prediction_df(self, function: RowFunction, errors: Floats) -> Floats | float:
        """Return the degrees of freedom of each row's prediction."""
        return self.fit.covariance.fixed_df or self.df(self.row_gradients(function), errors)

    def predictor_covariances(self, block: Block, names: Collection[str]) -> Pairs:
        """Return each row's covariance of each pair of predictors, in the order of `names`."""
        pairs = self._products(block, names, self._among_params)
        if edge := self.estimate.edge:
            is_free = ~edge.pins(self.estimate.working(block).matrices[MEAN].to_numpy())
            pairs = {pair: v * is_free if MEAN in pair else v for pair, v in pairs.items()}
        if not self.estimate.effects:
            return pairs
        for pair, values in self._groups.covariances(block, names).items():
            pairs[pair] = pairs[pair] + values
        for moved, cross in self._groups.with_params(block, names).items():
            working = self.estimate.working(block)
            for name in names:
                parts = self._gradient_parts(block, working, name)
                shared = sum(np.vecdot(matrix.to_numpy(), cross[:, at]) for matrix, at in parts)
                pair = (moved, name) if (moved, name) in pairs else (name, moved)
                pairs[pair] = pairs[pair] + (2 * shared if name == moved else shared)
        return pairs

    @property
    def _among_params(self) -> Floats:
        added = self._groups.among_params if self.estimate.effects else 0.0
        return self.fit.covariance.matrix + added

    @property
    def _groups(self) -> GroupErrors:
        return effect_errors(self.fit)

    @cached_property
    def _jacobians(self) -> dict[str, Floats]:
        """For each design, the derivative of its coefficients in the working parameters."""
        return {name: self.estimate.jacobian(name) for name in self.estimate.problem.bases}

    def _add_derivatives(
        self, sums: Floats, block: Block, slopes: Predictors, groups: Sequence[slice]
    ) -> None:
        """Add to the derivatives of each group's sums, one sum for each row of the slopes."""
        working, size = self.estimate.working(block), self.estimate.layout.size
        for name, values in slopes.items():
            design, part = self._design(block, working, name)
            sums[..., part] += _projected(design, values, groups)
        if effects := self.estimate.effects:
            for own, at in zip(sums, groups, strict=True):
                own[:, size:] += effects.totals(
                    block.take(at), {n: v[:, at] for n, v in slopes.items()}
                )

    def _design(self, block: Block, working: Block, name: str) -> tuple[Matrix, slice]:
        """Return the derivative of a predictor or its spread in its own parameters, and those."""
        effects, slices = self.estimate.effects, self.estimate.layout.slices
        if effects and name in SPREADS:
            return Matrix(spread_gradient(effects, block, name)), slices[SCALES]
        return working.design(name), slices[name]

    def _products(self, block: Block, names: Collection[str], form: Floats) -> Pairs:
        """Return a quadratic form in each row's gradients of each pair of predictors."""
        working, pairs = self.estimate.working(block), {}
        parts = {name: self._gradient_parts(block, working, name) for name in names}
        for first, second in combinations_with_replacement(names, 2):
            products = [
                row_products(left, form[rows, columns], right)
                for left, rows in parts[first]
                for right, columns in parts[second]
            ]
            pairs[first, second] = sum(products[1:], products[0])
        return pairs

    def _gradient_parts(
        self, block: Block, working: Block, name: str
    ) -> list[tuple[Matrix, slice]]:
        """Return matrices that add up to a predictor's gradient, and the parameters of each."""
        parts = [self._design(block, working, name)]
        if (effects := self.estimate.effects) and name in effects.predictors:
            parts.append((Matrix(effects.gradient(block, name)), slice(None)))
        return parts


def in_null_space(estimate: Estimate, name: str) -> Mask:
    """Tell which columns of a design have a part in any aliasing or separation."""
    basis = estimate.problem.bases[name]
    return np.zeros_like(basis.kept) if basis.null is None else np.asarray(basis.null.any(axis=0))


def is_regular(estimate: Estimate) -> bool:
    """Tell whether no column is aliased or separated, so that every prediction is estimable."""
    return not any(in_null_space(estimate, name).any() for name in estimate.problem.bases)


def is_inestimable(estimate: Estimate, block: Block) -> Mask:
    """Tell which rows would be predicted otherwise, had other columns been the aliased ones."""
    found = np.zeros(block.n_rows, dtype=bool)
    for name, matrix in block.matrices.items():
        is_finite = _separated_limits(estimate, name, matrix) == 0
        share = estimate.effects.aliased_shares(block, name) if estimate.effects else 0.0
        found |= is_finite & _leaves_span(estimate, name, matrix, share)
    return found


def _projected(matrix: Matrix, values: Floats, groups: Sequence[slice]) -> Floats:
    """Return X'v within each group of rows, with shape (groups, rows of `values`, columns)."""
    if len(groups) == 1:
        return np.asarray(matrix.project(values)[None])
    return np.array([matrix.take(at).project(values[:, at]) for at in groups])


def _separated_limits(estimate: Estimate, name: str, matrix: Matrix) -> Floats:
    separation = estimate.problem.separations.get(name)
    return separation.limits(matrix) if separation else np.zeros(matrix.n_rows)


def _leaves_span(
    estimate: Estimate, name: str, matrix: Matrix, share: Floats | float = 0.0
) -> Mask:
    """Tell which rows are no combination of those fitted. Group effects take up `share`."""
    null = estimate.problem.bases[name].null
    if null is None or not len(null):
        return np.zeros(matrix.n_rows, dtype=bool)
    sizes = abs(matrix).predict(abs(null))
    return np.asarray(
        (abs(matrix.predict(null) - share) > _CANCELLED * (sizes + abs(share))).any(axis=0)
    )


def _variances(slopes: Predictors, covariances: Pairs, block: Block) -> Floats:
    """A predictor that is held, such as an infinite log(theta), adds nothing whatever its slope."""
    total = np.zeros((1, block.n_rows))
    for (first, second), values in covariances.items():
        share = slopes[first] * slopes[second] * (values if first == second else 2 * values)
        total = total + (share if values.all() else np.where(values == 0, 0.0, share))
    return total
