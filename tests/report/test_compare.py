"""nb.compare sets fits side by side."""

import re
import shutil
import subprocess

import numpy as np
import pytest
from support import load

import negbin as nb


@pytest.fixture(scope="module")
def fits():
    small = nb.fit("los ~ hmo", load("medpar"))
    return small, small.update("~ . + white").with_cov(cluster="provnum")


def cells(table, label, below=0):
    lines = table.as_text().splitlines()
    first = next(number for number, line in enumerate(lines) if line.startswith(label))
    return lines[first + below].removeprefix(label).split()


def test_each_fit_shows_its_own_estimates_errors_and_covariance(fits):
    table = nb.compare(*fits, names=["plain", "clustered"], digits=4, stars=False)
    assert cells(table, "hmo") == [f"{fit.params['hmo']:.4f}" for fit in fits]
    assert cells(table, "hmo", 1) == [f"({fit.bse['hmo']:.4f})" for fit in fits]
    assert cells(table, "white") == [f"{fits[1].params['white']:.4f}"]
    assert cells(table, "theta") == [f"{fit.theta:.4f}" for fit in fits]
    assert cells(table, "AIC") == [f"{fit.aic:.1f}" for fit in fits]
    footer = " ".join(table.as_text().split())
    assert "information for plain; CR2 sandwich over 54 clusters of provnum for cl" in footer
    assert "*" not in footer


def test_stars_follow_the_pvalues_and_leave_the_decimal_points_in_line(fits):
    table = nb.compare(fits[0])
    assert 0.001 < fits[0].pvalues["hmo"] < 0.01
    assert cells(table, "hmo") == ["-0.150**"]
    assert len({line.index(".") for line in table.as_text().splitlines()[1:5]}) == 1


def test_rate_ratios_are_those_of_irr(fits):
    table, expected = nb.compare(fits[0], irr=True, stars=False), fits[0].irr().loc["hmo"]
    assert cells(table, "hmo") == [f"{expected['irr']:.3f}"]
    assert cells(table, "hmo", 1) == [f"({expected['std_error']:.3f})"]


def test_a_tiny_coefficient_is_not_shown_as_zero():
    fit = nb.fit("interlocks ~ assets", load("Ornstein"))
    shown = float(cells(nb.compare(fit, stars=False), "assets")[0])
    assert shown == pytest.approx(fit.params["assets"], rel=0.05)


def test_what_differs_between_the_models_is_named():
    quine = load("quine")
    table = nb.compare(nb.fit("Days ~ Eth", quine, family="poisson"), nb.fit("Days ~ Eth", quine))
    assert cells(table, "Family") == ["Poisson", "Negative"]
    assert cells(table, "Family", 1) == ["binomial"]
    assert len(cells(table, "theta")) == 1


def test_a_separated_fit_carries_its_warning():
    with pytest.warns(nb.SeparationWarning):
        fit = nb.fit("y ~ g", {"y": [3, 1, 9, 0, 0, 0], "g": np.repeat([0, 1], 3)})
    assert cells(nb.compare(fit), "g") == ["-Inf"]
    assert "(1): Separation" in nb.compare(fit).as_text()


def test_names_stay_text_in_html_and_latex(fits):
    table = nb.compare(*fits, names=["<b>", r"\a & 5%"])
    assert "<th>&lt;b&gt;</th>" in table.as_html()
    rows = [line for line in table.as_latex().splitlines() if line.endswith(r" \\")]
    assert {len(re.findall(r"(?<!\\)&", row)) for row in rows} == {2}
    assert r"\textbackslash{}a \& 5\%" in rows[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"names": ["one"]}, "each of the 2"),
        ({"names": "ab"}, "a list"),
        ({"digits": -1}, "digits"),
    ],
)
def test_a_bad_argument_is_refused(fits, options, message):
    with pytest.raises(nb.NegbinError, match=message):
        nb.compare(*fits, **options)


def test_rows_keep_the_order_of_every_fit():
    medpar = nb.datasets.medpar()
    absorbed = nb.fit("los ~ hmo", medpar, absorb="provnum")
    lines = nb.compare(absorbed, nb.fit("los ~ hmo + white", medpar)).as_text().splitlines()
    names = [line.split()[0] for line in lines if line[0].isalpha()]
    assert names[:3] == ["Intercept", "hmo", "white"]


def test_the_footer_repeats_a_warning_about_groups():
    data = {"y": [1, 5, 9, 0] * 5, "g": [row // 4 for row in range(20)]}
    with pytest.warns(nb.BoundaryWarning) as caught:
        fit = nb.fit("y ~ 1 + (1 | g)", data)
    assert str(caught[0].message) in " ".join(nb.compare(fit).as_text().split())


def labels(table):
    return [label for label in table.as_frame().index if label]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"keep": ["Eth[T.N]", "Age"]}, ["Eth[T.N]", "Age[T.F1]", "Age[T.F2]", "Age[T.F3]"]),
        ({"keep": r"F[23]\]$|^Int"}, ["Intercept", "Age[T.F2]", "Age[T.F3]"]),
        ({"drop": ["Age", "Intercept"]}, ["Eth[T.N]"]),
        ({"order": "Eth", "drop": "Age"}, ["Eth[T.N]", "Intercept"]),
        ({"keep": "Eth", "rename": {"Eth[T.N]": "Not Aboriginal"}}, ["Not Aboriginal"]),
    ],
)
def test_coefficients_are_chosen_ordered_and_renamed(quine, options, expected):
    found = labels(nb.compare(nb.fit("Days ~ Age + Eth", quine), **options))
    assert found == [*expected, "theta", "Observations", "Log-likelihood", "AIC", "BIC"]


def test_names_with_one_label_share_a_row(quine):
    fits = nb.fit("Days ~ Eth", quine), nb.glm_nb("Days ~ Eth", quine)
    table = nb.compare(*fits, rename={"EthN": "Eth[T.N]"}, drop=["Intercept", "(Intercept)", "BIC"])
    assert labels(table) == ["Eth[T.N]", "theta", "Observations", "Log-likelihood", "AIC"]
    assert len(cells(table, "Eth[T.N]")) == 2


def test_star_levels_are_obeyed_in_any_order(fits):
    for levels in ([0.1, 0.05, 0.01], (0.01, 0.1, 0.05)):
        table = nb.compare(fits[0], stars=levels)
        assert cells(table, "hmo") == ["-0.150***"]
        assert "*** p < 0.01, ** p < 0.05, * p < 0.1" in table.as_text()


@pytest.mark.parametrize(("ci", "alpha"), [(True, 0.05), (0.9, 0.1)])
def test_intervals_are_those_of_conf_int(fits, ci, alpha):
    frame = nb.compare(*fits, ci=ci, irr=True, keep="hmo").as_frame()
    limits = [np.exp(fit.conf_int(alpha).loc["hmo"]) for fit in fits]
    assert list(frame.iloc[1]) == [f"[{low:.3f}, {high:.3f}]" for low, high in limits]
    low, high = fits[0].theta_conf_int(alpha, method="wald")
    assert frame.iloc[3, 0] == f"[{low:.3f}, {high:.3f}]"


def test_what_else_defines_each_model_gets_a_row():
    data = load("medpar")
    one = nb.fit("los ~ hmo + offset(log(type))", data, absorb="age80 + died", subset="white == 1")
    other = nb.fit("los ~ hmo", data, absorb="died", exposure="type", freq_weights=data["type"])
    frame = nb.compare(one, other, rows={"Year": [1991, None]}).as_frame()
    expected = {
        "Offset": ["log(type)", ""],
        "Exposure": ["", "type"],
        "Frequencies": ["", "(from type)"],
        "Subset": ["white == 1", ""],
        "Absorbed: age80": ["Yes", "No"],
        "Absorbed: died": ["Yes", "Yes"],
        "Year": ["1991", ""],
    }
    assert {label: list(frame.loc[label]) for label in expected} == expected


def test_latex_raises_the_stars_and_lines_up_the_decimal_points(fits):
    latex = nb.compare(fits[0], caption="Days & nights").as_latex()
    assert r"hmo & $-$0.150\rlap{$^{**}$} \\" in latex
    assert r"Observations & 1,495\hphantom{.000} \\" in latex
    assert r"\caption{Days \& nights}" in latex


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles_with_booktabs_alone(fits, tmp_path):
    text = "[a_b] ~ 50% & {$x^2$} # \\ \u2265 \u03bb"
    options = {"rename": {"hmo": text}, "rows": {text: [text, -1]}, "names": [text, "*"]}
    tables = [nb.compare(*fits, **options, caption=text), nb.compare(*fits, ci=True), fits[1].irr()]
    body = "\n\n".join(table.as_latex() for table in [*tables, fits[0].summary(irr=True)])
    page = (
        rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{body}\end{{document}}"
    )
    (tmp_path / "paper.tex").write_text(page, encoding="utf-8")
    command = ["pdflatex", "-halt-on-error", "-interaction=batchmode", "paper.tex"]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True, check=False).returncode == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": "whte"}, "did you mean 'white'"),
        ({"drop": "("}, "no row to drop"),
        ({"rename": {"HMO": "x"}}, "no row to rename"),
        ({"rename": {"hmo": "white"}}, "two rows of one fit"),
        ({"stars": [5, 1]}, "stars must be"),
        ({"stars": "yes"}, "stars must be"),
        ({"ci": 0.05}, "a level such as"),
        ({"rows": {"Sample": ["All"]}}, "each of the 2"),
    ],
)
def test_an_option_that_cannot_be_obeyed_is_refused(fits, options, message):
    with pytest.raises(nb.NegbinError, match=message):
        nb.compare(*fits, **options)


def test_restricted_likelihoods_stand_together_only_under_the_same_coefficients(tmp_path):
    formulas = [f"los ~ {terms} + (1 | provnum)" for terms in ("hmo", "hmo + died")]
    small, large = (nb.fit(formula, load("medpar"), method="reml") for formula in formulas)
    by_ml = [f"{nb.fit(formula, load('medpar')).aic:.1f}" for formula in formulas]
    assert cells(nb.compare(small, small), "AIC") == [f"{small.aic:.1f}"] * 2
    assert cells(nb.compare(small, large), "AIC") == by_ml
    large.save(tmp_path / "large.json")
    assert cells(nb.compare(small, nb.load(tmp_path / "large.json")), "AIC") == by_ml[:1]


def test_a_mixed_model_beside_one_with_a_smooth_is_scored_in_the_same_way(tmp_path):
    """The smooth is a straight line here, so the two are one model."""
    rng, g = np.random.default_rng(3), np.arange(300) // 10
    x = rng.normal(size=300)
    data = {"y": rng.poisson(np.exp(1 + 0.3 * x + rng.normal(0, 0.6, 30)[g])), "x": x, "g": g}
    options = {"family": "poisson", "method": "ml", "quadrature": 1}
    line, curve = (nb.fit(f"y ~ {term} + (1 | g)", data, **options) for term in ("x", "s(x)"))
    assert curve.smooths.edf.item() == pytest.approx(1)
    assert line.aic > curve.aic + 20
    assert cells(nb.compare(line, curve), "AIC") == [f"{curve.aic:.1f}"] * 2
    with pytest.warns(nb.NegbinWarning, match="by aic"):
        assert nb.anova(line, curve).aic.tolist() == pytest.approx([curve.aic] * 2, abs=0.01)
    line.save(tmp_path / "line.json")
    assert cells(nb.compare(curve, nb.load(tmp_path / "line.json")), "AIC") == [f"{curve.aic:.1f}"]
