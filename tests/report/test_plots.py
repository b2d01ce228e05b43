"""Each plot draws the numbers that scipy, or the fit's own tables, give."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import negbin as nb

FORMULA = "art ~ fem + ment"
PLOTS = {
    "diagnostics": lambda plot, **options: plot.diagnostics(**options),
    "rootogram": lambda plot, **options: plot.rootogram(**options),
    "coefficients": lambda plot, **options: plot.coefficients(**options),
    "effect": lambda plot, **options: plot.effect("ment", "fem", **options),
    "profile": lambda plot, **options: plot.profile("ment", **options),
    "cure": lambda plot, **options: plot.cure("ment", **options),
}


@pytest.fixture(autouse=True)
def _no_windows():
    plt.switch_backend("agg")
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def fit(articles):
    return nb.fit(FORMULA, articles)


@pytest.mark.parametrize("name", PLOTS)
def test_a_plot_draws_on_the_axes_given_and_changes_no_setting(fit, name):
    before, (figure, ax) = dict(plt.rcParams), plt.subplots()
    assert PLOTS[name](fit.plot, ax=ax) is ax
    figure.canvas.draw()
    assert all(each.get_xlabel() for each in ax.child_axes or [ax])
    assert plt.get_fignums() == [figure.number]
    assert dict(plt.rcParams) == before


@pytest.mark.parametrize(
    "make",
    [
        lambda data: nb.fit(FORMULA, data, family="nb1", freq_weights="kid5"),
        lambda data: nb.hurdle(FORMULA + " | ment", data, exposure="phd"),
        lambda data: nb.fit(FORMULA, data, absorb="kid5", cov_type="nonrobust"),
        lambda data: nb.fit(FORMULA + " + (1 | kid5)", data, quadrature=1),
    ],
)
@pytest.mark.filterwarnings("ignore::negbin.errors.BoundaryWarning")
def test_other_models_have_every_plot(articles, make):
    plot = make(articles).plot
    for draw, ax in zip(PLOTS.values(), plt.subplots(len(PLOTS))[1], strict=True):
        assert all(each.has_data() for each in draw(plot, ax=ax).child_axes or [ax])


@pytest.mark.parametrize("largest", [8, 119])
def test_a_rootogram_hangs_the_observed_from_the_expected(fit, articles, largest):
    bars = fit.plot.rootogram(largest).patches
    edges = np.append(0, 1 + (1 if largest < 60 else 2) * np.arange(len(bars))) - 0.5
    model = stats.nbinom(fit.theta, fit.theta / (fit.theta + fit.fittedvalues))
    expected = np.diff(model.cdf(edges[:, None]).sum(axis=1))
    assert_allclose(
        [bar.get_height() ** 2 for bar in bars], np.histogram(articles["art"], edges)[0]
    )
    assert_allclose([(b.get_y() + b.get_height()) ** 2 for b in bars], expected, atol=1e-9)


def test_coefficients_are_drawn_as_rate_ratios(fit):
    ax = fit.plot.coefficients()
    assert_allclose(ax.lines[-1].get_xdata(), np.exp(fit.params.iloc[1:]))
    ends = np.array(ax.collections[0].get_segments())[..., 0]
    assert_allclose(ends, np.exp(fit.conf_int().iloc[1:]))


def test_an_effect_is_the_prediction_along_the_variable(fit):
    x, y = fit.plot.effect("ment", "fem").lines[1].get_data()
    assert_allclose(y, fit.predict(pd.DataFrame({"ment": x, "fem": "Women"})))


def test_a_profile_is_the_likelihood_ratio_of_refits(fit, articles):
    theta, statistic = fit.plot.profile().lines[0].get_xydata()[40]
    held = nb.fit(FORMULA, articles, theta=theta)
    assert statistic == pytest.approx(2 * (fit.llf - held.llf), rel=1e-3)


def test_a_cure_plot_sums_the_residuals_in_order(fit, articles):
    expected = fit.resid_response.groupby(articles["phd"]).sum().cumsum()
    assert_allclose(fit.plot.cure("phd").lines[-1].get_data(), [expected.index, expected])


def test_the_most_influential_rows_are_named(fit):
    texts = ", ".join(text.get_text() for text in fit.plot.diagnostics("leverage").texts)
    assert set(map(str, fit.get_influence().cooks_d.nlargest(3).index)) <= set(texts.split(", "))


def test_dollar_signs_are_not_read_as_mathematics(articles):
    data = articles.assign(band=np.where(articles["phd"] > 3, r"$5 \to$9", "$1_$5"))
    ax = nb.fit("art ~ band", data).plot.effect("band")
    ax.figure.canvas.draw()
    assert ax.get_xticklabels()[0].get_text() == r"\$1_\$5"


def test_an_effect_averaged_over_a_separated_level_is_refused(articles):
    with pytest.warns(nb.SeparationWarning):
        fit = nb.fit("I(art * (kid5 < 3)) ~ ment + C(kid5)", articles)
    with pytest.raises(nb.NegbinError, match="choose other levels"):
        fit.plot.effect("ment")
    assert (fit.plot.effect("ment", at={"kid5": 0}).lines[0].get_ydata() > 0).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda plot: plot.rootogram(ax="left"), "one matplotlib Axes"),
        (lambda plot: plot.diagnostics(ax=plt.subplots(3)[1]), "or four"),
        (lambda plot: plot.rootogram(-1), "whole number"),
        (lambda plot: plot.coefficients("mnt"), "did you mean 'ment'"),
        (lambda plot: plot.effect("fem", "ment", at={"ment": range(9)}), "at most 8"),
    ],
)
def test_bad_arguments_are_refused_with_the_remedy(fit, call, message):
    with pytest.raises(nb.NegbinError, match=message):
        call(fit.plot)


def test_a_rootogram_of_large_counts_gives_the_zeros_their_own_bar():
    y = np.random.default_rng(0).negative_binomial(0.5, 0.001, 400)
    first = nb.fit("y ~ 1", {"y": y}).plot.rootogram().patches[0]
    assert first.get_height() ** 2 == pytest.approx(np.sum(y == 0))


def test_no_row_gets_the_same_random_draw_in_every_set_of_data():
    def third_residual(seed):
        y = np.random.default_rng(seed).negative_binomial(1, 0.5, 30) * (np.arange(30) != 2)
        return nb.fit("y ~ 1", {"y": y}).plot.diagnostics("residuals").lines[1].get_ydata()[2]

    assert third_residual(0) == third_residual(0)
    assert np.median([third_residual(seed) for seed in range(7)]) > -2


@pytest.fixture(scope="module")
def panel():
    rng, row = np.random.default_rng(0), np.arange(300)
    data = pd.DataFrame({"id": row // 5, "year": 2008 + row % 5, "t": rng.uniform(1, 9, 300)})
    day = pd.date_range("2020-01-01", periods=300, tz="Europe/Berlin")
    return data.assign(treated=data["id"] % 2, y=rng.negative_binomial(2, 0.2, 300), day=day)


def test_an_event_study_is_drawn_against_time(panel):
    fit = nb.fit("y ~ t + i(year, treated, ref=2010)", panel, absorb="id + year")
    _, estimates, reference = fit.plot.coefficients().lines
    assert_allclose(estimates.get_data(), [[2008, 2009, 2011, 2012], np.exp(fit.params.iloc[1:])])
    assert_allclose(reference.get_data(), [[2010], [1]])
    assert len(fit.plot.coefficients(list(fit.params.index)).get_yticks()) == 5


def test_the_axis_of_an_effect_fits_the_curve_over_a_rug_of_the_data(panel):
    ax = nb.fit("I(y + 500) ~ t", panel, family="poisson").plot.effect("t")
    assert 490 < ax.get_ylim()[0] < ax.get_ylim()[1] < 520
    marks = np.array(ax.collections[-1].get_segments())[:, 0, 0]
    assert len(marks) > 250
    assert np.isin(marks, panel["t"]).all()


def test_points_are_scaled_to_the_exposure_of_the_curve(panel):
    ax = nb.fit("y ~ day", panel, exposure="t").plot.effect("day", points=True, exposure=100)
    inside, above = (points.get_offsets()[:, 1] for points in ax.collections[-2:])
    rates = np.sort(100 * panel["y"] / panel["t"])
    assert_allclose(np.sort(inside), rates[: len(inside)])
    assert len(inside) + len(above) == len(panel)
    assert "exposure of 100" in " ".join(ax.get_title("left").split())


def test_a_smooth_of_dates_is_drawn_against_dates():
    from matplotlib.dates import date2num

    rng, day = np.random.default_rng(0), pd.date_range("2020-01-01", periods=200)
    data = pd.DataFrame({"day": day, "x": rng.uniform(size=200), "y": rng.poisson(5, 200)})
    for term in ("s(day)", "te(day, x, k=3)"):
        axes = nb.fit(f"y ~ {term}", data, family="poisson").plot.smooths()
        assert_allclose(axes.dataLim.intervalx, date2num(day[[0, -1]]))


def test_a_table_names_groups_only_if_the_model_has_some():
    fit = nb.fit("front ~ law + s(month)", nb.datasets.seatbelts())
    assert "group" not in f"{fit.margins('law')} {fit.emmeans('law')} {fit.get_margeff()}"
