"""A fit's summary says what was fitted, and prints whole on any terminal."""

import io
from contextlib import redirect_stdout

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import negbin as nb


def words(report):
    return " ".join(str(report).split())


def test_a_summary_names_each_part_and_each_argument_on_rows(articles):
    options = {"exposure": "phd", "weights": "phd", "subset": "kid5 < 3"}
    text = words(nb.hurdle("art ~ ment", articles, dispersion="~ fem", **options).summary())
    assert "Zero part: ~ ment Dispersion: ~ fem Exposure: phd Weights: phd Subset: kid5 < 3" in text


def test_rs_call_has_the_arguments(articles):
    fit = nb.glm_nb("art ~ ment", articles, offset="log(phd)", theta=2)
    assert "(formula = art ~ ment, offset = log(phd), theta = 2, link = log)" in words(
        fit.summary()
    )


def test_a_model_from_arrays_says_that_it_has_an_exposure(articles):
    model = nb.Model(articles["art"], articles[["ment"]], exposure=articles["phd"].to_numpy())
    assert "Exposure: (given)" in words(model.fit().summary())


def test_the_slope_of_a_time_comes_with_its_unit(quine):
    data = quine.assign(day=pd.date_range("2024-01-01", periods=len(quine)))
    fit = nb.fit("Days ~ day", data)
    for table in (fit.summary(), fit.irr(), nb.compare(fit)):
        assert "The slope of day is per second" in words(table)
    assert "slope" not in words(nb.fit("Days ~ C(day.dt.month)", data).summary())


def test_a_summary_shows_ratios_with_their_intervals(articles):
    fit = nb.zeroinfl("art ~ fem | ment", articles)
    frame = fit.summary(alpha=0.1, irr=True).as_frame().loc[fit.params.index]
    assert_allclose(frame[["5 %", "95 %"]].astype(float), np.exp(fit.conf_int(0.1)), rtol=1e-3)
    shown = (frame["Rate ratio"] + frame["Odds ratio"]).astype(float)
    assert_allclose(shown, np.exp(fit.params), rtol=1e-3)


def test_irr_has_the_odds_ratios_of_a_zero_part(articles):
    fit = nb.hurdle("art ~ fem | ment", articles)
    table = fit.irr()
    assert_allclose(table["irr"], np.exp(fit.params))
    assert "odds ratios of a positive count" in str(table.round(2))
    assert list(table.tidy()) == list(fit.tidy())
    assert_allclose(table.iloc[1:].tidy()["statistic"], fit.tvalues.iloc[1:])


@pytest.mark.parametrize("length", [20, 31, 45, 70])
def test_long_names_leave_each_pvalue_on_one_line_with_its_stars(articles, length):
    name = "m" * length
    fit = nb.fit(f"art ~ fem + {name}", articles.rename(columns={"ment": name}))
    for table in (fit.summary(), fit.summary(irr=True), fit.irr(), nb.compare(fit, fit, fit)):
        lines = str(table).splitlines()
        assert (
            max(len(line) for line in lines if "Formula" not in line[:8] and line[:1] != " ") <= 80
        )
        assert sum(line.startswith(name) for line in lines) == 1
        assert "..." not in str(table)
    assert any(
        " ".join(line.split()).endswith("e-16 ***") for line in str(fit.summary()).splitlines()
    )


def test_a_table_of_tests_prints_its_pvalues_beside_long_names(articles):
    name = "m" * 60
    data = articles.rename(columns={"ment": name})
    small, fit = nb.fit("art ~ fem", data), nb.fit(f"art ~ fem + {name}", data)
    for table in (fit.drop1(), fit.anova(), fit.wald_test_terms(), nb.anova(small, fit)):
        assert "2e-16" in str(table)
        assert "..." not in str(table)
        assert table.tidy()["p_value"].iloc[-1] == table["pvalue"].iloc[-1]


def test_intervals_and_degrees_of_freedom_leave_room_for_the_pvalues():
    fit = nb.fit("los ~ hmo + C(type)", nb.datasets.medpar(), cluster="provnum")
    (header,) = (line for line in str(fit.summary(irr=True)).splitlines() if "Pr(>" in line)
    assert header.split()[0] == "Rate"


def test_latex_wraps_only_the_labels_that_would_overflow_the_page(articles):
    name = "_".join(["mentor"] * 12)
    long = nb.fit(f"art ~ {name}", articles.rename(columns={"ment": name}))
    assert r"\begin{tabular}{p{" in nb.compare(long).as_latex()
    assert r"mentor\_\allowbreak{}mentor" in nb.compare(long).as_latex()
    assert r"\begin{tabular}{l" in nb.compare(nb.fit("art ~ ment", articles)).as_latex()


def test_a_printed_table_gives_the_numbers_that_it_shows(articles):
    fit = nb.fit("art ~ ment + I(ment^2)", articles)
    assert fit.summary(0.1).tidy().equals(fit.tidy(0.1))
    table = nb.compare(fit, fit, irr=True, keep="I(ment^2)", rename={"I(ment^2)": "Square"}).tidy()
    assert table[["model", "term"]].to_numpy().tolist() == [["(1)", "Square"], ["(2)", "Square"]]
    assert table["estimate"].tolist() == [fit.irr()["irr"].iloc[-1]] * 2


@pytest.mark.parametrize("encoding", ["ascii", "cp437"])
@pytest.mark.parametrize("function", [nb.fit, nb.glm_nb])
def test_every_table_prints_in_a_narrow_encoding(quine, function, encoding):
    fit = function("Days ~ Eth + Age", quine)
    with redirect_stdout(stream := io.TextIOWrapper(io.BytesIO(), encoding)):
        tables = fit.irr(), fit.drop1(), fit.emmeans("Age"), fit.get_margeff(), fit.test_poisson()
        print(fit.summary(), nb.compare(fit), *tables, flush=True)
    assert b"Signif. codes:  0 '***' 0.001" in stream.buffer.getvalue()


def test_a_zero_part_that_is_not_written_is_shown_without_the_random_terms():
    data = nb.datasets.medpar()
    fit = nb.hurdle("I(los - 1) ~ hmo + (1 | provnum)", data)
    assert "Zero part: ~ hmo Link:" in " ".join(str(fit.summary()).split())
