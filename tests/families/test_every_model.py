"""Every public member of a result, on every model: it gives finite numbers, or says why not."""

import dataclasses
import pickle
from functools import cache
from itertools import product

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import negbin as nb

KINDS = ("fit", "truncated", "hurdle", "zeroinfl")
MODELS = [
    *product(KINDS, ("poisson", "nb1", "nb2", "nbp"), [None]),
    *product(KINDS, ["nb2"], ["~ z"]),
]


@dataclasses.dataclass(frozen=True)
class Spec:
    kind: str
    family: str
    dispersion: str | None

    @property
    def is_glm(self):
        return self.kind == "fit" and self.family in ("poisson", "nb2")

    @property
    def has_one_theta(self):
        return self.family != "poisson" and not self.dispersion

    def fit(self, data=None, **options):
        data = table(self.kind) if data is None else data
        formula = "y ~ x + g" + " | z" * (self.kind in ("hurdle", "zeroinfl"))
        options |= {"family": self.family, "dispersion": self.dispersion, "exposure": "t"}
        return getattr(nb, self.kind)(formula, data, **options)


every_model = pytest.mark.parametrize(
    "spec", [Spec(*model) for model in MODELS], ids=["-".join(filter(None, m)) for m in MODELS]
)


@cache
def table(kind):
    """Data on which every model has a maximum inside its range."""
    rng, n = np.random.default_rng(5), 400
    data = pd.DataFrame({name: rng.normal(size=n) for name in "xzu"})
    data = data.assign(g=rng.choice(["a", "b"], n), t=rng.uniform(1, 2, n), f=rng.integers(1, 3, n))
    mu = data["t"] * np.exp(1.6 + 0.6 * data["x"] + 0.5 * (data["g"] == "b"))
    y = rng.poisson(rng.gamma(mu**0.5, mu**0.5))
    if kind in ("hurdle", "zeroinfl"):
        y *= rng.random(n) > expit(data["z"].to_numpy() - 1)
    data = data.assign(y=y, site=np.arange(n) % 25)
    return data[y > 0] if kind == "truncated" else data


def predictions(fit):
    kinds = ["link", "variance", "prob", *fit.family.quantities]
    return [fit.predict(table("fit").head(3), which=which) for which in kinds]


def plots(fit):
    from matplotlib.figure import Figure

    def axes():
        return Figure().add_subplot()

    drawn = [
        fit.plot.diagnostics("qq", ax=axes()),
        fit.plot.rootogram(ax=axes()),
        fit.plot.coefficients(ax=axes()),
        fit.plot.effect("x", ax=axes()),
        fit.plot.cure("x", ax=axes()),
    ]
    assert all(ax.has_data() for ax in drawn)
    return 0


def summaries(fit):
    summary = fit.summary()
    assert all(name in summary.as_text() and name in summary.as_html() for name in fit.params.index)
    return len(summary.as_latex())


# How to call a member, where reading it or calling it without arguments will not do.
CALLS = {
    "add1": lambda fit: fit.add1("u"),
    "anova": lambda fit: fit.anova().iloc[1:],
    "conf_int": lambda fit: [fit.conf_int(), fit.conf_int(method="profile", names="x")],
    "emmeans": lambda fit: [(means := fit.emmeans("g")).summary_frame(), means.pairs()],
    "evaluate": lambda fit: fit.evaluate(table("truncated")).drop(["deviance", "mean_deviance"]),
    "f_test": lambda fit: fit.f_test("x = 0").pvalue,
    "get_distribution": lambda fit: fit.get_distribution().cdf(3),
    "get_influence": lambda fit: fit.get_influence().summary_frame(),
    "get_margeff": lambda fit: fit.get_margeff().summary_frame().loc[["x"]],
    "get_prediction": lambda fit: fit.get_prediction().summary_frame(obs=True),
    "glance": lambda fit: fit.glance(),
    "plot": plots,
    "predict": predictions,
    "resid_quantile": lambda fit: fit.resid_quantile(seed=0),
    "save": lambda fit: 0,  # tests/saving has it on every model.
    "simulate": lambda fit: fit.simulate(2, seed=0),
    "step": lambda fit: fit.step(". ~ . + u").steps["aic"],
    "summary": summaries,
    "t_test": lambda fit: fit.t_test("x = 0.5").summary_frame(),
    "test_poisson": lambda fit: fit.test_poisson().pvalue,
    "test_random": lambda fit: fit.test_random().pvalue,
    "test_zeros": lambda fit: fit.test_zeros().pvalue,
    "delta_method": lambda fit: fit.delta_method(lambda b: b["x"] ** 2).tidy(),
    "margins": lambda fit: fit.margins("g").contrast().tidy(),
    "update": lambda fit: fit.update(". ~ . - g").params,
    "wald_test": lambda fit: fit.wald_test("x = 0").pvalue,
    "with_cov": lambda fit: [fit.with_cov("HC3").bse, fit.with_cov(cluster="site").bse],
}
NOT_NUMBERS = {"aliased", "dropped", "family", "formula", "separated"}


def refusals(spec):
    """The members that have no meaning for a model."""
    refused = {
        "fixef",
        "icc",
        "r2",
        "random",
        "ranef",
        "smooths",
        "random_sd",
        "random_sd_se",
        "random_sd_conf_int",
        "test_random",
    }
    refused.add("steps")
    if not spec.is_glm:
        refused |= {"deviance", "null_deviance", "resid_deviance"}
    if spec.dispersion:
        refused |= {"theta", "theta_se", "alpha", "alpha_se", "null_deviance"}
    if spec.family == "poisson":
        refused.add("power")
    if not spec.has_one_theta:
        refused.add("theta_conf_int")
    if not spec.has_one_theta or spec.family == "nbp":
        refused.add("test_poisson")
    if spec.kind != "fit":
        refused |= {"empirical_bayes", "test_zeros"}
    return refused


def not_estimated(spec):
    """The members that are NaN or infinite, since the model fixes them."""
    fixed = {"df"} if spec.family == "nbp" else {"df", "power_se"}
    return fixed | ({"theta", "theta_se", "alpha_se"} if spec.family == "poisson" else set())


def is_finite(value):
    if isinstance(value, list):
        return all(map(is_finite, value))
    if isinstance(value, pd.DataFrame):
        value = value.select_dtypes("number")
    return np.size(value) and np.isfinite(np.asarray(value, float)).all()


@every_model
def test_every_member_answers_or_is_refused_with_a_reason(spec):
    pytest.importorskip("matplotlib")
    fit, refused, not_finite = spec.fit(), set(), set()
    for name in (name for name in dir(nb.Results) if not name.startswith("_")):
        try:
            value = CALLS[name](fit) if name in CALLS else getattr(fit, name)
            value = value() if callable(value) else value
        except nb.NegbinError as error:
            assert len(str(error).split()) > 6  # noqa: PT017
            refused.add(name)
            continue
        if name not in NOT_NUMBERS and not is_finite(value):
            not_finite.add(name)
    assert refused == refusals(spec)
    assert not_finite == not_estimated(spec)


@every_model
def test_frequency_weights_give_the_results_of_repeated_rows(spec):
    data = table(spec.kind)
    weighted = spec.fit(freq_weights="f", cov_type="HC1")
    repeated = spec.fit(data.loc[data.index.repeat(data["f"])], cov_type="HC1")
    for name in ("params", "bse", "llf", "llnull", "bic", "pearson_chi2"):
        assert_allclose(getattr(weighted, name), getattr(repeated, name), rtol=1e-6)
    assert_allclose(spec.fit(weights="f").params, repeated.params, rtol=1e-6)


@every_model
def test_a_fit_survives_pickling_and_is_the_maximum_of_its_model(spec):
    fit = pickle.loads(pickle.dumps(spec.fit()))
    power = [fit.power] if spec.family == "nbp" else []
    point = [*fit.params, *power, *([fit.alpha] if spec.has_one_theta else [])]
    assert fit.model.loglike(point) == pytest.approx(fit.llf, rel=1e-12)
    covariance = np.linalg.inv(-fit.model.hessian(point))
    assert_allclose(covariance @ fit.model.score(point), 0, atol=1e-8)
    assert_allclose(np.sqrt(covariance.diagonal()[: len(fit.params)]), fit.bse, rtol=1e-5)


def test_all_the_models_of_one_data_set_stand_in_one_table():
    specs = [Spec(*model) for model in MODELS if model[0] != "truncated"]
    fits = [spec.fit(table("hurdle")) for spec in specs]
    text = str(nb.compare(*fits))
    assert all(f"{fit.aic:.1f}"[:-2] in text for fit in fits)
