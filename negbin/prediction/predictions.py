"""A fit's predictions, distributions and simulated counts, for any rows."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from negbin.errors import (
    DataWarning,
    NegbinError,
    UndefinedError,
    flag,
    names_replacements,
    one_of,
    warn,
    whole_number,
)
from negbin.families import MEAN
from negbin.fitting import NEW, Block, Effects
from negbin.formula import Spec
from negbin.formula.spec import UNSEEN_CHOICES
from negbin.inference.fitted import Fitted
from negbin.inference.term_parts import TermPart, smooth_parts, term_part
from negbin.inference.wald import critical_t, critical_z
from negbin.matrix import Floats
from negbin.model.rows import MemoryRows, NewRows
from negbin.prediction.contrasts import label_index, spell
from negbin.prediction.covariates import Conditions, read_groups
from negbin.prediction.delta import DeltaMethod, RowFunction, Scenario, is_inestimable, is_regular
from negbin.prediction.distribution import Distribution, predictive_quantiles, simulator
from negbin.prediction.estimates import Estimates, Joint
from negbin.prediction.quantities import (
    Estimand,
    check_estimates,
    check_size,
    read_counts,
    read_quantities,
    read_quantity,
)
from negbin.prediction.unknown_groups import SPREADS, predictors, spreads, unknown_columns
from negbin.seeds import Seed
from negbin.tables import BROOM_COLUMNS

_INSTEAD = {
    **dict.fromkeys(["linpred", "linpred_se"], "get_prediction(new, which='link')"),
    **dict.fromkeys(["t_test", "tvalues"], "conf_int(), or margins().contrast() to compare means"),
    "row_labels": "predicted.index",
    "var_pred_mean": "var_pred",
    "var_resid": "predict(new, which='variance')",
    "method=": "the limits are symmetric on the link's scale, as statsmodels' 'endpoint' ones are",
}


@names_replacements(_INSTEAD, ["conf_int"])
@dataclass(frozen=True, eq=False)
class Prediction:
    """What `get_prediction` returns. For ``which="prob"``, each result has a column a count.

    For a new group, the errors and limits are those of that group's own value, which is unknown.
    Under ``groups="average"`` they are those of the mean over all groups.
    """

    which: str
    _delta: DeltaMethod = field(repr=False)
    _labels: Sequence[Any] | None = field(repr=False)
    _rows: NewRows = field(repr=False)
    groups: str = "fitted"

    @property
    def predicted(self) -> Any:
        """The predictions."""
        return _predicted(self._delta.fit, self.which, self._labels, self._rows)

    @property
    def se(self) -> Any:
        """Their standard errors, by the delta method."""
        return _labelled(self._labels, self._rows, lambda block: self._columns(None, block)[1])

    predicted_mean, se_mean = predicted, se  # as statsmodels' GLM spells them

    @property
    def var_pred(self) -> Any:
        """The squares of the standard errors."""
        return self.se**2

    def conf_int(self, alpha: float = 0.05, *, obs: bool = False) -> pd.DataFrame:
        """Return limits, in the columns 0 and 1.

        Parameters
        ----------
        alpha
            One less the coverage.
        obs
            Give an interval for a new count, and not for its mean. It is a pair of counts, and
            allows for the parameters' uncertainty.
        """
        self._check(alpha, obs)
        if obs:
            return self._frame([0, 1], partial(self._for_counts, alpha))
        return self._frame([0, 1], lambda block: self._columns(alpha, block)[2:])

    def summary_frame(self, alpha: float = 0.05, *, obs: bool = False) -> pd.DataFrame:
        """Return the predictions, standard errors and limits, under statsmodels' names.

        The columns are ``mean``, ``mean_se``, ``mean_ci_lower`` and ``mean_ci_upper``, and with
        `obs` also ``obs_ci_lower`` and ``obs_ci_upper``. For anything but the mean they are
        ``predicted``, ``se``, ``ci_lower`` and ``ci_upper``.
        """
        self._check(alpha, obs)
        names = ["predicted", "se", "ci_lower", "ci_upper"]
        if self.which == "mean":
            names = ["mean", *(f"mean_{name}" for name in names[1:])]

        def columns(block: Block) -> list[Floats]:
            return self._columns(alpha, block) + (self._for_counts(alpha, block) if obs else [])

        return self._frame(names + obs * ["obs_ci_lower", "obs_ci_upper"], columns)

    def tidy(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return the columns of a fit's ``tidy()``, on the rows' index.

        A prediction tests nothing, so ``statistic`` and ``p_value`` are NaN.
        """
        self._check(alpha, obs=False)

        def columns(block: Block) -> list[Floats]:
            value, error, *limits = self._columns(alpha, block)
            return [value, error, *[np.full_like(value, np.nan)] * 2, *limits]

        return self._frame(BROOM_COLUMNS, columns)

    def _check(self, alpha: float, obs: bool) -> None:
        critical_z(alpha)
        if flag("obs", obs) and self.which != "mean":
            raise NegbinError(
                f"obs=True gives an interval for a count, which goes with which='mean', "
                f"not {self.which!r}"
            )

    def _columns(self, alpha: float | None, block: Block) -> list[Floats]:
        """Return the values, errors and any limits, each with shape (quantities, rows)."""
        delta, covariances, found = self._delta, None, []
        eta, sds = delta.estimate.predictors(block), spreads(delta.estimate.effects, block)
        is_average = self.groups == "average"
        move, own = (Scenario(block, eta | sds), {}) if is_average else (Scenario(block, eta), sds)
        for quantity in read_quantities(delta.fit, self.which, self._labels):
            function = RowFunction.from_quantity(quantity, move)
            if not covariances:
                covariances = delta.predictor_covariances(block, function.parts[0][1])
                for key, sd in own.items():
                    if (pair := (SPREADS[key],) * 2) in covariances:
                        covariances[pair] = covariances[pair] + sd[0] ** 2
            value, error = function.value, delta.prediction_errors(function, covariances)
            limits = []
            if alpha is not None:
                margin = self._critical(alpha, function, error, own) * error
                limits = [quantity.scale.shifted(value, change) for change in (-margin, margin)]
            if own:  # The limits stand about the typical group, and the value is the mean.
                mean = RowFunction.from_quantity(quantity, Scenario(block, eta | own)).value
                ratio = quantity.scale.slope(mean) / quantity.scale.slope(value)
                value, error = mean, np.where(mean == value, error, error * ratio)
            found.append((value, error, *limits))
        return [np.array(column) for column in zip(*found, strict=True)]

    def _for_counts(self, alpha: float, block: Block) -> list[Floats]:
        """Where the errors have degrees of freedom, they are widened by the ratio of t to z."""
        delta, eta = self._delta, self._delta.estimate.predictors(block)
        eta, sds = {MEAN: eta[MEAN], **eta}, spreads(delta.estimate.effects, block)
        function = RowFunction.from_quantity(read_quantity(delta.fit, "mean"), Scenario(block, eta))
        pairs = delta.predictor_covariances(block, eta)
        of_mean = {pair: v for pair, v in pairs.items() if {*pair} <= function.parts[0][1].keys()}
        t = self._critical(alpha, function, delta.prediction_errors(function, of_mean), sds)
        widening = (t / critical_z(alpha)) ** 2
        pairs = {pair: widening * values for pair, values in pairs.items()}
        for key, sd in sds.items():
            if SPREADS[key] == MEAN:  # One rule serves for the unknown effect and for the error.
                sds[key] = np.sqrt(widening * sd**2 + (sd > 0) * pairs[MEAN, MEAN])
                pairs |= {pair: v * (sd[0] == 0) for pair, v in pairs.items() if MEAN in pair}
        levels = (alpha / 2, 1 - alpha / 2)
        return [*predictive_quantiles(delta.estimate.family, eta | sds, pairs, levels)[:, None]]

    def _critical(
        self, alpha: float, function: RowFunction, errors: Floats, sds: Mapping[str, Floats]
    ) -> Any:
        """Return each row's t. All of a new group's error rests on the variance components."""
        for sd in sds.values():
            errors = np.where(sd[0] > 0, 0.0, errors)
        return critical_t(alpha, self._delta.prediction_df(function, errors))

    def _frame(self, names: list[Any], columns: Callable[[Block], list[Floats]]) -> pd.DataFrame:
        labels: Any = names if self._labels is None else list(product(names, self._labels))
        frame: pd.DataFrame = self._rows.by_row(lambda b: np.concatenate(columns(b)), labels)
        return frame


@dataclass(frozen=True, eq=False)
class TermPredictions(Prediction):
    """What ``get_prediction(which="terms")`` returns. Each result has a column for each term."""

    _parts: Sequence[TermPart] = field(default=(), repr=False)

    @classmethod
    def from_fit(cls, fit: Fitted, rows: NewRows) -> TermPredictions:
        """Take the terms that have coefficients, and then the smooths."""
        specs = fit.model.specs
        parts = [
            term_part(fit, t.label, name, t.columns) for name in specs for t in specs[name].terms
        ]
        parts += [part for _, part in smooth_parts(fit)]
        if not parts:
            raise UndefinedError("the model has no terms beside its intercept; use which='link'")
        return cls("terms", DeltaMethod.from_fit(fit), [p.label for p in parts], rows, _parts=parts)

    @property
    def predicted(self) -> Any:
        """What each term adds to its linear predictor."""
        return self._rows.by_row(lambda block: self._columns(None, block)[0], self._labels)

    predicted_mean = predicted

    def _columns(self, alpha: float | None, block: Block) -> list[Floats]:
        values, errors = np.swapaxes([p.values(p.design(block)) for p in self._parts], 0, 1)
        margins = critical_t(alpha or 0.05, fewest_df(self._delta.fit)) * errors
        return [values, errors, values - margins, values + margins]


def fewest_df(fit: Fitted) -> float:
    """Return degrees of freedom that are safe for any combination of a term's coefficients."""
    return fit.covariance.fixed_df or float(np.fmin.reduce(fit.df, initial=np.inf))


def new_rows(
    fit: Fitted,
    newdata: Any,
    offset: Any,
    exposure: Any,
    unseen: str,
    groups: str = "fitted",
    exog: Any = None,
) -> NewRows:
    """Encode the rows to predict for, and warn of any whose prediction the fit does not settle."""
    if newdata is not None and exog is not None:
        raise NegbinError("exog= is another name for newdata; pass one of them")
    newdata = exog if newdata is None else newdata
    _refuse_added_offset(fit.model.specs[MEAN], offset=offset, exposure=exposure)
    one_of("unseen", unseen, UNSEEN_CHOICES)
    levels = {} if newdata is None else {"unseen": unseen}  # The fitted rows have no new level.
    if read_groups(fit, groups) != "fitted":
        levels["groups"] = groups
    rows = fit.model.new_rows(newdata, offset=offset, exposure=exposure, **levels).listed()
    estimate, link = fit.estimate, fit.estimate.family.link
    is_doubted = newdata is not None and not is_regular(estimate)
    if is_doubted and (count := rows.count(partial(is_inestimable, estimate))):
        warn(
            f"{count:,} of the new rows lie outside what the fitted rows determine, such as "
            "an empty cell. They are predicted, as in R, as if the aliased coefficients "
            "were zero, which is arbitrary.",
            DataWarning,
        )
    is_doubted = link.is_bounded and rows.blocks is not fit.model.blocks
    if is_doubted and (count := rows.count(lambda b: estimate.predictors(b)[MEAN][0] < 0)):
        warn(
            f"{count:,} of the new rows have a negative linear predictor, which under the "
            f"{link} link gives no distribution; their means are NaN.",
            DataWarning,
        )
    return rows


def _refuse_added_offset(spec: Spec, **given: Any) -> None:
    held = [*(f"offset({term.text})" for term in spec.offsets), *(f"{a}=" for a in spec.arguments)]
    for role, value in given.items():
        if held and value is not None and role not in spec.arguments:
            raise NegbinError(
                f"the fit has {' and '.join(held)}, which {role}= would add to, not replace; "
                "set those values in the new rows, or with the keyword that the fit had"
            )


def predict(fit: Fitted, rows: NewRows, which: str, y_values: Any) -> Any:
    """Return a quantity for each row."""
    if which == "terms" and y_values is None:
        return TermPredictions.from_fit(fit, rows).predicted
    return _predicted(fit, which, read_counts(fit, which, y_values, rows.blocks.n_rows), rows)


def get_prediction(
    fit: Fitted, rows: NewRows, which: str, y_values: Any, groups: str
) -> Prediction:
    """Return a quantity for each row, with standard errors and intervals."""
    if which == "terms" and y_values is None:
        return TermPredictions.from_fit(fit, rows)
    counts = read_counts(fit, which, y_values, rows.blocks.n_rows)
    return Prediction(which, DeltaMethod.from_fit(fit), counts, rows, groups)


def average_prediction(
    fit: Fitted, rows: NewRows, which: str, y_values: Any, groups: str, **arguments: Any
) -> Estimates:
    """Return the mean over the complete rows. The table names any offset among `arguments`."""
    if which == "terms":
        raise NegbinError("which='terms' has no average; leave out average=, or use which='link'")
    counts, delta = read_counts(fit, which, y_values, 1), DeltaMethod.from_fit(fit)
    check_estimates(len(counts or ()), "choose fewer counts with y_values=")
    quantities, effects = read_quantities(fit, which, counts), delta.estimate.effects

    def of_block(block: Block) -> tuple[Floats, list[pd.DataFrame]]:
        move = Scenario(block, predictors(delta.estimate, block))
        functions = (RowFunction.from_quantity(quantity, move) for quantity in quantities)
        of_new = (
            _new_group_totals(effects, quantities, move) if effects and groups == "fitted" else []
        )
        return delta.sums(block, functions, len(quantities), block.frequencies)[0], of_new

    sums, of_new = rows.reduce(of_block)
    if of_new:
        sums = np.hstack([sums, pd.concat(of_new).groupby(level=[0, 1, 2]).sum().T])
    if not sums[0, 0]:
        raise NegbinError("there is no complete row to average over; fill in the missing values")
    if rows.missing is not None:
        warn(f"The average leaves out {rows.missing.sum():,} rows that lack a value.", DataWarning)
    given = " and ".join(
        f"{role}={spell(value) if np.isscalar(value) else '(an array)'}"
        for role, value in arguments.items()
        if value is not None
    )
    notes = [f"With {given}."] if given else Conditions(fit, groups=groups).notes()
    return Estimates.from_joint(
        Joint(delta, delta.averages(sums).functions),
        label_index([("count", counts)] if counts else []),
        title="Average prediction" + ("" if which == "mean" else f" of {which}"),
        notes=(f"Averaged over {sums[0, 0]:,.10g} rows.", *notes),
        compared=(0,) if counts else (),
    )


def get_distribution(fit: Fitted, rows: NewRows) -> Distribution:
    """Return each row's distribution at the estimates, with scipy's methods."""
    block = rows.blocks.collect("get_distribution()")
    gaps = np.zeros(block.n_rows) if rows.missing is None else np.where(rows.missing, np.nan, 0)
    with np.errstate(all="ignore"):
        eta = {name: v[0] + gaps for name, v in predictors(fit.estimate, block).items()}
    if isinstance(rows, MemoryRows):
        eta = {name: rows.spread(values) for name, values in eta.items()}
    return Distribution(fit.estimate.family, eta)


def simulate(fit: Fitted, rows: NewRows, n: int, seed: Seed) -> pd.DataFrame:
    """Draw `n` sets of counts at the estimates, as the columns ``sim_1``, ``sim_2``..."""
    n = whole_number("n", n, 1)
    check_size(rows.blocks.n_rows, n, "lower n")
    names = [f"sim_{number + 1}" for number in range(n)]
    counts: pd.DataFrame = rows.by_row(simulator(fit.estimate, n, seed), names, is_random=True)
    return counts


def _predicted(fit: Fitted, which: str, counts: Sequence[int] | None, rows: NewRows) -> Any:
    estimate, quantities = fit.estimate, read_quantities(fit, which, counts)

    def values(block: Block) -> Floats:
        eta, found = predictors(estimate, block), np.empty((len(quantities), block.n_rows))
        for row, quantity in zip(found, quantities, strict=True):
            row[:] = quantity.value(eta)
        return found

    return _labelled(counts, rows, values)


def _labelled(
    labels: Sequence[Any] | None, rows: NewRows, values: Callable[[Block], Floats]
) -> Any:
    """Return a frame with these labels, or a Series if there are none."""
    return rows.by_row(values, labels) if labels else rows.by_row(lambda block: values(block)[0])


def _new_group_totals(
    effects: Effects, quantities: Iterable[Estimand], move: Scenario
) -> list[pd.DataFrame]:
    """Return the slopes of the quantities' sums in each spherical effect of each new group."""
    block, unknown, tables = move.block, unknown_columns(effects, move.block), {}
    slopes = [quantity.slopes(move.eta) for quantity in quantities] if unknown else []
    for index, columns in unknown.items():
        name, codes = effects.terms[index].predictor, np.minimum(block.terms[index].codes, NEW)
        for place, column in enumerate(block.frequencies * columns.T):
            by_row = np.vstack([column * own.get(name, 0.0) for own in slopes])
            tables[index, place] = pd.DataFrame(by_row.T).groupby(codes).sum()
    return [pd.concat(tables)] if tables else []
