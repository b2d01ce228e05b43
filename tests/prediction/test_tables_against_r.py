"""Expected values are those of marginaleffects, emmeans, car and mice: tests/reference/tables.R."""

from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import load, reference

import negbin as nb
from negbin.inference.multiplicity import Comparisons

EXPECTED = reference("tables")


@cache
def school():
    return nb.glm_nb("Days ~ Eth * Age + Sex", load("quine"))


@cache
def trial():
    return nb.glm_nb("y ~ trt * age + I(age^2)", load("epil"), exposure="base")


@cache
def papers():
    return nb.glm_nb("art ~ fem * ment + I(ment^2) + kid5", load("bioChemists"))


@cache
def inflated():
    return nb.zeroinfl("art ~ fem + mar + ment | fem + ment", load("bioChemists"))


@cache
def nested(child):
    data = load("Salamanders")
    species = sorted(set(data["spp"]))
    data["kind"] = data["spp"].map(dict(zip(species, "aabbbcc", strict=True)))
    numbers = ["i", "ii", "i", "ii", "iii", "i", "ii"]
    data["number"] = data["spp"].map(dict(zip(species, numbers, strict=True)))
    return nb.glm_nb(f"count ~ mined + kind / {child}", data)


@cache
def pooled():
    fits = []
    for m in range(1, 6):
        data = load("bioChemists")
        gaps = np.arange(0, len(data), 7)
        data.loc[gaps, "ment"] = (gaps + 1) * m % 23
        fits.append(nb.glm_nb("art ~ fem + ment + kid5", data))
    return nb.pool(fits)


def by_age(**options):
    return school().emmeans("Age", **options)


TABLES = {
    "margins": lambda: school().margins("Age"),
    "margins_by": lambda: school().margins("Age", by="Sex"),
    "margins_observed": lambda: school().margins(by="Eth"),
    "margins_at": lambda: trial().margins("trt", at={"age": 30}),
    "margins_weighted": lambda: trial().margins("trt", at={"base": 10}, weights="period"),
    "average": lambda: trial().get_prediction(load("epil")[:50], average=True),
    "margins_difference": lambda: (
        school().margins("Age").contrast("F0", "difference", adjust="none")
    ),
    "margins_ratio": lambda: school().margins("Age").contrast(adjust="none"),
    "effects_by": lambda: papers().get_margeff(variables="ment", by="fem"),
    "effects_all": lambda: papers().get_margeff("all", variables="ment"),
    "effects_median": lambda: papers().get_margeff("median", variables="ment"),
    "control": lambda: by_age().contrast("control", scale="ratio"),
    "control_by": lambda: by_age(by="Eth").contrast(ref="F2"),
    "control_difference": lambda: by_age().contrast(scale="difference", adjust="holm"),
    "consecutive": lambda: by_age().contrast("consecutive", adjust="sidak"),
    "poly": lambda: by_age().contrast("poly"),
    "custom": lambda: by_age().contrast({"late": [-0.5, -0.5, 0.5, 0.5]}),
    "interaction": lambda: school().emmeans("Eth", "Age").contrast().contrast(adjust="none"),
    "at_exposure": lambda: trial().emmeans("trt", at={"base": 8}),
    "count_part": lambda: inflated().emmeans("fem", which="mean-main"),
    "zero_part": lambda: inflated().emmeans("fem", which="prob-structural"),
    "odds_ratio": lambda: inflated().emmeans("fem", which="prob-structural").pairs(),
    "nested_kind": lambda: nested("spp").emmeans("kind"),
    "nested_species": lambda: nested("spp").emmeans("spp"),
    "nested_other": lambda: nested("spp").emmeans("mined"),
    "nested_pairs": lambda: nested("spp").emmeans("kind").pairs(),
    "renumbered_kind": lambda: nested("number").emmeans("kind"),
    "peak": lambda: papers().delta_method(lambda b: -b["ment"] / (2 * b["I(ment^2)"])),
    "pooled": pooled,
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_has_rs_numbers(name):
    table = TABLES[name]().tidy()[:20]
    for column in table.columns.intersection(EXPECTED[name]):
        # R differences its slopes numerically, and finds Dunnett's quantile to 5e-4.
        assert_allclose(table[column], EXPECTED[name][column], 1e-4, 1e-9, err_msg=column)


def test_the_multivariate_t_is_within_the_error_of_rs_simulation():
    table, expected = by_age().contrast("consecutive").tidy(), EXPECTED["consecutive_mvt"]
    assert_allclose(table["p_value"], expected["p_value"], atol=1e-3)
    assert_allclose(table["conf_high"], expected["conf_high"], rtol=1e-3)


@pytest.mark.parametrize(("name", "method"), [("tukey", "pairwise"), ("dunnett", "control")])
def test_adjustments_on_few_degrees_of_freedom_are_those_of_emmeans(name, method):
    table, expected = by_age().contrast(method).tidy(), EXPECTED[f"{name}_t"]
    family = Comparisons(name, np.full(len(table), 7.0))
    assert_allclose(family.pvalues(table["statistic"].to_numpy()), expected["p_value"], 1e-5)
    margin = family.critical_values(0.05) * table["std_error"] / table["estimate"]
    assert_allclose(table["estimate"] * np.exp(margin), expected["conf_high"], 1e-4)


@pytest.mark.parametrize("df", [5.0, np.inf])
def test_the_multivariate_t_of_all_pairs_among_equals_is_tukeys(df):
    first, second = np.triu_indices(5, 1)
    weights, t = np.eye(5)[first] - np.eye(5)[second], np.linspace(0.5, 3.5, 10)
    ours, exact = (Comparisons(m, np.full(10, df), weights @ weights.T) for m in ("mvt", "tukey"))
    assert_allclose(ours.pvalues(t), exact.pvalues(t), atol=1e-4)
    assert_allclose(ours.critical_values(0.05), exact.critical_values(0.05), rtol=1e-4)


def test_pooling_has_mices_degrees_of_freedom_and_theta():
    for name in ("df", "fmi", "theta", "theta_se"):
        assert_allclose(getattr(pooled(), name), EXPECTED["pooled"][name], 1e-4, err_msg=name)


def test_aicc_is_that_of_performance():
    assert school().aicc == pytest.approx(EXPECTED["aicc"])
