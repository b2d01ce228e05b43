"""A fit's predictions, distributions and simulated counts, for any rows."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from negbin.errors import (
    DataWarning,
    NegbinError,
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
from negbin.inference.seeds import Seed
from negbin.inference.wald import critical_t, critical_z
from negbin.matrix import Floats
from negbin.model.rows import MemoryRows, NewRows
from negbin.prediction.contrasts import label_index, spell
from negbin.prediction.delta import (
    DeltaMethod,
    Linearised,
    RowFunction,
    Scenario,
    is_inestimable,
    is_regular,
)
from negbin.prediction.distribution import Distribution, predictive_quantiles, simulator
from negbin.prediction.estimates import Estimates, Joint
from negbin.prediction.margins import row_notes
from negbin.prediction.scenarios import check_estimates
from negbin.prediction.targets import Target, check_size, read_targets
from negbin.prediction.terms import TermPredictions
from negbin.prediction.unknown_groups import (
    SPREADS,
    predictors,
    read_groups,
    spreads,
    unknown_columns,
)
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
    _targets: Mapping[int | None, Target] = field(repr=False)
    _rows: NewRows = field(repr=False)
    groups: str = "fitted"

    def __getstate__(self) -> dict[str, Any]:
        """Targets are closures, so a pickle has only the counts from which to make them again."""
        return vars(self) | {"_targets": None if None in self._targets else list(self._targets)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        targets = read_targets(state["_delta"].fit, state["which"], state["_targets"], 1)
        vars(self).update(state, _targets=targets)

    @property
    def predicted(self) -> Any:
        """The predictions."""
        return _predicted(self._delta.fit, self._targets, self._rows)

    @property
    def se(self) -> Any:
        """Their standard errors, by the delta method."""
        return _labelled(self._targets, self._rows, lambda block: self._columns(None, block)[1])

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
        """Return the values, errors and any limits, each with shape (targets, rows)."""
        delta, covariances, found = self._delta, None, []
        eta, sds = delta.estimate.predictors(block), spreads(delta.estimate.effects, block)
        is_average = self.groups == "average"
        move, own = (Scenario(block, eta | sds), {}) if is_average else (Scenario(block, eta), sds)
        for target in self._targets.values():
            function = RowFunction.from_target(target, move)
            if not covariances:
                covariances = delta.predictor_covariances(block, function.parts[0][1])
                for key, sd in own.items():
                    if (pair := (SPREADS[key],) * 2) in covariances:
                        covariances[pair] = covariances[pair] + sd[0] ** 2
            value, error = function.value, delta.prediction_errors(function, covariances)
            limits = []
            if alpha is not None:
                margin = self._critical(alpha, function, error, own) * error
                limits = [target.scale.shifted(value, change) for change in (-margin, margin)]
            if own:
                typical, value = (
                    value,
                    RowFunction.from_target(target, Scenario(block, eta | own)).value,
                )
                ratio = target.scale.slope(value) / target.scale.slope(typical)
                error = np.where(value == typical, error, error * ratio)
            found.append((value, error, *limits))
        return [np.array(column) for column in zip(*found, strict=True)]

    def _for_counts(self, alpha: float, block: Block) -> list[Floats]:
        """Where the errors have degrees of freedom, they are widened by the ratio of t to z."""
        delta, eta = self._delta, self._delta.estimate.predictors(block)
        eta, sds = {MEAN: eta[MEAN], **eta}, spreads(delta.estimate.effects, block)
        function = RowFunction.from_target(self._targets[None], Scenario(block, eta))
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
        labels: Any = names if None in self._targets else list(product(names, self._targets))
        frame: pd.DataFrame = self._rows.by_row(lambda b: np.concatenate(columns(b)), labels)
        return frame


def predict(
    fit: Fitted,
    newdata: Any,
    which: str,
    *,
    offset: Any,
    exposure: Any,
    unseen: str,
    groups: str,
    y_values: Any,
    exog: Any,
) -> Any:
    """Predict for new rows, or for the fitted ones."""
    rows = _rows_to_predict(fit, _either(newdata, exog), offset, exposure, unseen, groups)
    if which == "terms" and y_values is None:
        return TermPredictions.from_fit(fit, rows).predicted
    return _predicted(fit, read_targets(fit, which, y_values, rows.blocks.n_rows), rows)


def get_prediction(
    fit: Fitted,
    newdata: Any,
    which: str,
    *,
    offset: Any,
    exposure: Any,
    unseen: str,
    groups: str,
    y_values: Any,
    exog: Any,
    average: bool,
) -> Any:
    """Predict with standard errors and intervals, for each row or on average over them."""
    rows = _rows_to_predict(fit, _either(newdata, exog), offset, exposure, unseen, groups)
    if which == "terms" and y_values is None and not average:
        return TermPredictions.from_fit(fit, rows)
    targets = read_targets(fit, which, y_values, 1 if average else rows.blocks.n_rows)
    delta = DeltaMethod.from_fit(fit)
    if not flag("average", average):
        return Prediction(which, delta, targets, rows, groups)
    given = [
        f"{role}={spell(value) if np.isscalar(value) else '(an array)'}"
        for role, value in (("offset", offset), ("exposure", exposure))
        if value is not None
    ]
    notes = [f"With {' and '.join(given)}."] if given else row_notes(fit, {}, None, groups)
    return _averaged(Prediction(which, delta, targets, rows, groups), notes)


def get_distribution(
    fit: Fitted, newdata: Any, *, offset: Any, exposure: Any, unseen: str, groups: str, exog: Any
) -> Distribution:
    """Return each row's distribution at the estimates, with scipy's methods."""
    rows = _rows_to_predict(fit, _either(newdata, exog), offset, exposure, unseen, groups)
    block = rows.blocks.collect("get_distribution()")
    gaps = np.zeros(block.n_rows) if rows.missing is None else np.where(rows.missing, np.nan, 0)
    with np.errstate(all="ignore"):
        eta = {name: v[0] + gaps for name, v in predictors(fit.estimate, block).items()}
    if isinstance(rows, MemoryRows):
        eta = {name: rows.spread(values) for name, values in eta.items()}
    return Distribution(fit.estimate.family, eta)


def simulate(
    fit: Fitted, n: int, seed: Seed, *, newdata: Any, offset: Any, exposure: Any, unseen: str
) -> pd.DataFrame:
    """Draw `n` sets of counts at the estimates, as the columns ``sim_1``, ``sim_2``..."""
    n = whole_number("n", n, 1)
    rows = _rows_to_predict(fit, newdata, offset, exposure, unseen)
    check_size(rows.blocks.n_rows, n, "lower n")
    names = [f"sim_{number + 1}" for number in range(n)]
    counts: pd.DataFrame = rows.by_row(simulator(fit.estimate, n, seed), names, is_random=True)
    return counts


def _predicted(fit: Fitted, targets: Mapping[int | None, Target], rows: NewRows) -> Any:
    estimate = fit.estimate

    def values(block: Block) -> Floats:
        eta, found = predictors(estimate, block), np.empty((len(targets), block.n_rows))
        for row, target in zip(found, targets.values(), strict=True):
            row[:] = target.value(eta)
        return found

    return _labelled(targets, rows, values)


def _labelled(
    targets: Mapping[Any, Target], rows: NewRows, values: Callable[[Block], Floats]
) -> Any:
    if None in targets:
        return rows.by_row(lambda block: values(block)[0])
    return rows.by_row(values, list(targets))


def _averaged(prediction: Prediction, notes: list[str]) -> Estimates:
    """Return the mean prediction over the complete rows, by any frequencies that they have."""
    delta, targets, rows = prediction._delta, prediction._targets, prediction._rows
    check_estimates(len(targets), "choose fewer counts with y_values=")
    effects, which = (
        delta.estimate.effects if prediction.groups == "fitted" else None,
        prediction.which,
    )

    def sums(block: Block) -> tuple[Any, ...]:
        move, weights = Scenario(block, predictors(delta.estimate, block)), block.frequencies
        functions = (RowFunction.from_target(target, move) for target in targets.values())
        of_new = _new_group_totals(effects, targets.values(), move) if effects else []
        return *delta.sums(block, functions, len(targets), weights), of_new, weights.sum()

    *fields, of_new, count = rows.reduce(sums)
    if of_new:
        fields[2] = np.hstack([fields[2], pd.concat(of_new).groupby(level=[0, 1, 2]).sum().T])
    if not count:
        raise NegbinError("there is no complete row to average over; fill in the missing values")
    if rows.missing is not None:
        warn(f"The average leaves out {rows.missing.sum():,} rows that lack a value.", DataWarning)
    return Estimates.from_joint(
        Joint(delta, Linearised(*(field / count for field in fields))),
        label_index([] if None in targets else [("count", targets)]),
        title="Average prediction" + ("" if which == "mean" else f" of {which}"),
        notes=(f"Averaged over {count:,.10g} rows.", *notes),
        compared=() if None in targets else (0,),
    )


def _new_group_totals(
    effects: Effects, targets: Iterable[Target], move: Scenario
) -> list[pd.DataFrame]:
    """Return the slopes of the targets' sums in each spherical effect of each new group."""
    block, unknown, tables = move.block, unknown_columns(effects, move.block), {}
    slopes = [target.slopes(move.eta) for target in targets] if unknown else []
    for index, columns in unknown.items():
        name, codes = effects.terms[index].predictor, np.minimum(block.terms[index].codes, NEW)
        for place, column in enumerate(block.frequencies * columns.T):
            by_row = np.vstack([column * own.get(name, 0.0) for own in slopes])
            tables[index, place] = pd.DataFrame(by_row.T).groupby(codes).sum()
    return [pd.concat(tables)] if tables else []


def _rows_to_predict(
    fit: Fitted, newdata: Any, offset: Any, exposure: Any, unseen: str, groups: str = "fitted"
) -> NewRows:
    """Encode the rows, and warn of any whose prediction the fit does not settle."""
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


def _either(newdata: Any, exog: Any) -> Any:
    if newdata is not None and exog is not None:
        raise NegbinError("exog= is another name for newdata; pass one of them")
    return exog if newdata is None else newdata
