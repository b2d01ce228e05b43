"""What follows a fit: predictions, intervals, effects, influence and the summary.

Each contender fits beforehand, untimed. A result that keeps what it has computed is made anew for
each call. Every library takes the expected information here, so that their numbers agree.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import negbin as nb
from benchmarks.case import Case, Python, R
from benchmarks.data import NMES_FORMULA, covariates, real, simulated

_COUNTS = np.arange(10)


class _Model(NamedTuple):
    name: str
    formula: str
    data: Callable[[], pd.DataFrame]
    design: tuple[int, int]
    number: str

    def ours(self, call: Callable[[Any, Any], Any], value: Callable[[Any], float]) -> Python:
        def prepare(data: pd.DataFrame) -> tuple[Any, pd.DataFrame]:
            return nb.glm_nb(self.formula, data), data

        def afresh(pair: tuple[Any, pd.DataFrame]) -> Any:
            return call(replace(pair[0], _fit=replace(pair[0]._fit)), pair[1])

        return Python(afresh, value, prepare)

    def statsmodels(
        self, call: Callable[[Any, Any], Any], value: Callable[[Any], float], *, glm: bool = True
    ) -> Python:
        def prepare(data: pd.DataFrame) -> tuple[Any, pd.DataFrame]:
            import statsmodels.api as sm
            import statsmodels.formula.api as smf

            ours = nb.fit(self.formula, data)
            family = sm.families.NegativeBinomial(alpha=ours.alpha)
            model = smf.glm(self.formula, data, family=family)
            start = ours.params[model.exog_names].to_numpy()
            if glm:
                return model.fit(start), data
            model = smf.negativebinomial(self.formula, data)
            return model.fit([*start, ours.alpha], method="newton", disp=False), data

        def afresh(pair: tuple[Any, pd.DataFrame]) -> Any:
            pair[0]._cache.clear()
            vars(pair[0]._results).pop("_summary_statistics_cache", None)
            return call(*pair)

        return Python(afresh, value, prepare)

    def r(self, package: str, call: str, value: str) -> R:
        fit = f"m <- MASS::glm.nb({self.formula}, d, control = glm.control(epsilon = 1e-10))"
        return R(package, call, value, prepare=fit)

    def case(self, work: str, ours: Python, peers: dict[str, Python | R]) -> Case:
        return Case(f"{work}-{self.name}", self.data, ours, peers, self.design, tolerance=1e-4)


def _total(values: Any) -> float:
    return float(np.sum(np.asarray(values)))


def _column(name: str) -> Callable[[Any], float]:
    return lambda frame: float(frame[name].sum())


def _predict_one_row(model: _Model) -> Case:
    def ours(fit: Any, data: pd.DataFrame) -> Any:
        return fit.predict(data.iloc[0])

    def theirs(fit: Any, data: pd.DataFrame) -> Any:
        return fit.predict(data.iloc[:1])

    in_r = model.r("MASS", 'predict(m, d[1, ], type = "response")', "sum(fit)")
    peers = {"statsmodels": model.statsmodels(theirs, _total), "MASS": in_r}
    return model.case("predict-one-row", model.ours(ours, _total), peers)


def _predict(model: _Model) -> Case:
    def call(fit: Any, data: pd.DataFrame) -> Any:
        return fit.predict(data)

    in_r = model.r("MASS", 'predict(m, d, type = "response")', "sum(fit)")
    peers = {"statsmodels": model.statsmodels(call, _total), "MASS": in_r}
    return model.case("predict", model.ours(call, _total), peers)


def _intervals(model: _Model) -> Case:
    def call(fit: Any, data: pd.DataFrame) -> Any:
        return fit.get_prediction(data).summary_frame()

    value = _column("mean_ci_upper")
    limits = "p <- predict(m, d, se.fit = TRUE); exp(p$fit + outer(p$se.fit, qnorm(c(.025, .975))))"
    in_r = model.r("MASS", limits, "sum(fit[, 2])")
    peers = {"statsmodels": model.statsmodels(call, value), "MASS": in_r}
    return model.case("intervals", model.ours(call, value), peers)


def _probabilities(model: _Model) -> Case:
    def call(fit: Any, data: pd.DataFrame) -> Any:
        return fit.predict(data, which="prob", y_values=_COUNTS)

    table = 'outer(predict(m, d, type = "response"), 0:9, \\(mu, y) dnbinom(y, m$theta, mu = mu))'
    in_r = model.r("MASS", table, "sum(fit)")
    peers = {"statsmodels": model.statsmodels(call, _total, glm=False), "MASS": in_r}
    return model.case("probabilities", model.ours(call, _total), peers)


def _margins(model: _Model, *, in_r: bool) -> Case:
    def call(fit: Any, _: pd.DataFrame) -> Any:
        return fit.get_margeff(dummy=True).summary_frame()

    def value(frame: pd.DataFrame) -> float:
        return float(frame.loc[model.number].iloc[0])

    peers: dict[str, Python | R] = {"statsmodels": model.statsmodels(call, value, glm=False)}
    if in_r:
        estimate = f'fit$estimate[fit$term == "{model.number}"]'
        peers["marginaleffects"] = model.r("marginaleffects", "avg_slopes(m)", estimate)
    return model.case("margins", model.ours(call, value), peers)


def _influence(model: _Model) -> Case:
    def theirs(fit: Any, _: pd.DataFrame) -> Any:
        return fit.get_influence(observed=False).summary_frame()

    measures = "i <- influence(m); list(cooks.distance(m, i), dfbetas(m, i), rstudent(m, i))"
    peers = {
        "statsmodels": model.statsmodels(theirs, _column("cooks_d")),
        "MASS": model.r("MASS", measures, "sum(fit[[1]])"),
    }
    ours = model.ours(lambda fit, _: fit.get_influence().summary_frame(), _column("cooks_d"))
    return model.case("influence", ours, peers)


def _summary(model: _Model) -> Case:
    def call(fit: Any, _: pd.DataFrame) -> Any:
        return fit.summary().as_text(), fit.llf

    def value(result: tuple[str, float]) -> float:
        return result[1]

    in_r = model.r("MASS", "capture.output(print(summary(m)))", "logLik(m)")
    peers = {"statsmodels": model.statsmodels(call, value), "MASS": in_r}
    return model.case("summary", model.ours(call, value), peers)


def _quantile_residuals(model: _Model) -> Case:
    # The draws differ, so the contenders agree only on how many values they give.
    draws = "runif(nrow(d), pnbinom(m$y - 1, m$theta, mu = mu), pnbinom(m$y, m$theta, mu = mu))"
    in_r = model.r("MASS", f"mu <- fitted(m); qnorm({draws})", "sum(is.finite(fit))")
    ours = model.ours(lambda fit, _: fit.resid_quantile(), lambda v: _total(np.isfinite(v)))
    return model.case("quantile-residuals", ours, {"MASS": in_r})


def _inflation(model: _Model) -> Case:
    in_r = model.r("car", "vif(m)", "sum(as.matrix(fit)[, 1])")
    return model.case("vif", model.ours(lambda fit, _: fit.vif(), _column("gvif")), {"car": in_r})


def _fit_and_summary(model: _Model) -> Case:
    """R finds the null deviance and the covariance in the fit, and negbin in the summary."""

    def call(data: pd.DataFrame) -> Any:
        fit = nb.glm_nb(model.formula, data)
        fit.summary().as_text()
        return fit

    in_r = R("MASS", f"m <- glm.nb({model.formula}, d); capture.output(print(summary(m))); m")
    return model.case("fit-and-summary", Python(call), {"MASS": in_r})


def _means(model: _Model, factor: str) -> Case:
    ours = model.ours(lambda fit, _: fit.emmeans(factor).pairs(), _column("ratio"))
    pairs = f'summary(pairs(emmeans(m, "{factor}", data = d, type = "response")), infer = TRUE)'
    return model.case("emmeans", ours, {"emmeans": model.r("emmeans", pairs, "sum(fit$ratio)")})


def _average_predictions(model: _Model, factor: str) -> Case:
    call = f'avg_predictions(m, variables = "{factor}", type = "response")'
    ours = model.ours(lambda fit, _: fit.margins(factor).tidy(), _column("std_error"))
    in_r = model.r("marginaleffects", call, "sum(fit$std.error)")
    return model.case("average-predictions", ours, {"marginaleffects": in_r})


def _contrasts(model: _Model, factor: str) -> Case:
    means = f'emmeans(m, "{factor}", data = d, type = "response")'
    call = f'summary(contrast({means}, "trt.vs.ctrl"), infer = TRUE)'
    ours = model.ours(lambda fit, _: fit.emmeans(factor).contrast().tidy(), _column("estimate"))
    return model.case("contrasts", ours, {"emmeans": model.r("emmeans", call, "sum(fit$ratio)")})


def _row_effects(model: _Model) -> Case:
    ours = model.ours(lambda fit, _: fit.get_margeff("all").tidy(), _column("estimate"))
    in_r = model.r("marginaleffects", "slopes(m)", "sum(fit$estimate)")
    return model.case("row-effects", ours, {"marginaleffects": in_r})


def _delta_method(model: _Model, top: str, bottom: str) -> Case:
    def call(fit: Any, _: pd.DataFrame) -> Any:
        return fit.delta_method(lambda b: b[top] / b[bottom]).tidy()

    in_r = model.r("car", f'deltaMethod(m, "{top} / {bottom}")', "fit$SE")
    return model.case("delta-method", model.ours(call, _column("std_error")), {"car": in_r})


def _pooling(model: _Model) -> Case:
    ours = model.ours(lambda fit, _: nb.pool([fit] * 20).tidy(), _column("std_error"))
    call = "summary(pool(as.mira(rep(list(m), 20))), conf.int = TRUE)"
    return model.case("pool", ours, {"mice": model.r("mice", call, "sum(fit$std.error)")})


_SMALL = _Model("NMES1988", NMES_FORMULA, partial(real, "AER", "NMES1988"), (4406, 8), "school")
_LARGE = _Model(
    "1000000x10",
    "y ~ " + " + ".join(covariates(9)),
    partial(simulated, 1_000_000, 9),
    (1_000_000, 10),
    "x1",
)

_WIDE = _Model(
    "5000x200",
    "y ~ " + " + ".join(covariates(199)),
    partial(simulated, 5_000, 199),
    (5_000, 200),
    "x1",
)

_ON_BOTH = (
    _predict,
    _intervals,
    _probabilities,
    _influence,
    _quantile_residuals,
    _inflation,
    _summary,
    _fit_and_summary,
)

CASES = [
    *(make(model) for model in (_SMALL, _LARGE) for make in _ON_BOTH),
    _predict_one_row(_SMALL),
    _margins(_SMALL, in_r=True),
    _margins(_LARGE, in_r=False),  # marginaleffects would copy the data for each variable.
    _margins(_WIDE, in_r=False),
    _means(_SMALL, "health"),
    _average_predictions(_SMALL, "health"),
    _contrasts(_SMALL, "health"),
    _row_effects(_SMALL),
    _delta_method(_SMALL, "school", "chronic"),
    _pooling(_SMALL),
]
