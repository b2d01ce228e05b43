"""Files from earlier versions keep their meaning, and damaged ones are refused."""

import hashlib
import json
from functools import partial

import numpy as np
import pandas as pd
import pytest
from crossing import MODELS, NEW, table
from numpy.testing import assert_allclose
from support import TESTS

import negbin as nb

FOLDER = TESTS / "data" / "models"
KEPT = sorted(FOLDER.glob("*/*.model.json"))


@pytest.mark.filterwarnings("ignore:A saved model has no rows")
@pytest.mark.parametrize("path", KEPT, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_kept_file_gives_the_numbers_of_the_fit_that_wrote_it(path):
    model, rows = nb.load(path), pd.read_csv(path.parent / "rows.csv")
    expected = json.loads((path.parent / "expected.json").read_text())[path.name.partition(".")[0]]
    prediction = model.get_prediction(rows)
    found = {
        "params": model.params,
        "bse": model.bse,
        "pvalues": model.pvalues,
        "mean": prediction.predicted,
        "mean_se": prediction.se,
        "variance": model.predict(rows, "variance"),
    }
    for name, values in found.items():
        assert_allclose(values, np.array(expected[name], dtype=float), 1e-10, err_msg=name)
    assert all(name in str(model.summary()) for name in model.params.index)


@pytest.mark.parametrize("listing", sorted(FOLDER.glob("*/term_errors.json")))
def test_a_kept_file_gives_its_smooths_the_bands_that_they_had(listing):
    rows = pd.read_csv(listing.parent / "rows.csv")
    for name, expected in json.loads(listing.read_text()).items():
        terms = nb.load(listing.parent / name).get_prediction(rows, which="terms")
        assert_allclose(terms.se, np.array(expected, dtype=float), 1e-10, err_msg=name)


def test_every_kind_of_model_has_a_kept_file():
    lacking = MODELS.keys() - {path.name.partition(".")[0] for path in KEPT}
    assert not lacking, "run tests/reference/saved_models.py"


@pytest.fixture
def path(tmp_path):
    nb.fit("y ~ np.exp(x) + g", table(), offset="log(w)").save(tmp_path / "model.json")
    return tmp_path / "model.json"


def rewrite(path, change):
    """Alter a file's model, and give it the checksum that the manual describes."""
    saved = json.loads(path.read_text())
    saved["model"] = change(saved["model"])
    compact = json.dumps(saved["model"], separators=(",", ":"))
    path.write_text(json.dumps(saved | {"sha256": hashlib.sha256(compact.encode()).hexdigest()}))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[: len(text) // 2], "truncated"),
        (lambda text: "", "truncated"),
        (lambda text: "[" * 100_000, "truncated"),
        (lambda text: "[1, 2]", "not a negbin model"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "newer negbin"),
        (lambda text: text.replace('"version": 1', '"version": "1"'), "altered"),
        (lambda text: text.replace('"nb2"', '"poisson"'), "altered"),
        (lambda text: text.replace('"parameters": [', '"parameters": [1, '), "altered"),
    ],
)
def test_a_damaged_file_is_refused(path, change, message):
    path.write_text(change(path.read_text()))
    with pytest.raises(nb.ModelFileError, match=message):
        nb.load(path)


def test_a_file_may_be_laid_out_afresh(path):
    before = nb.load(path).predict(NEW)
    path.write_text(json.dumps(json.loads(path.read_text()), indent=4).replace("\n", "\r\n"))
    assert nb.load(path).predict(NEW).equals(before)


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(min(len(value), 2)):
            yield from places(value[key], (*path, key))


@pytest.mark.filterwarnings("ignore::negbin.NegbinWarning")
@pytest.mark.parametrize("junk", [None, "junk", [], -3])
def test_with_any_entry_replaced_a_model_works_or_gives_one_of_our_errors(path, junk):
    original = path.read_text()
    for *parents, last in list(places(json.loads(original)["model"]))[1:]:

        def change(model, parents=parents, last=last):
            holder = model
            for key in parents:
                holder = holder[key]
            holder[last] = junk
            return model

        path.write_text(original)
        rewrite(path, change)
        try:
            assert len(nb.load(path).predict(NEW)) == len(NEW)
        except nb.NegbinError as error:
            assert str(error), (parents, last)  # noqa: PT017


@pytest.mark.parametrize("replaced", ["np.exp(x)", "log(w)", "y"])
@pytest.mark.parametrize(
    "code",
    ["open('{}', 'w')", "x.to_csv('{}')", "np.savetxt('{}', x)", "x.apply('to_csv', args=['{}'])"],
)
def test_a_formula_in_a_file_cannot_write_a_file(path, replaced, code):
    target = path.with_name("written")
    code = json.dumps(code.format(target.as_posix()))
    rewrite(path, lambda model: json.loads(json.dumps(model).replace(f'"{replaced}"', code)))
    with pytest.raises(nb.NegbinError):
        nb.load(path).evaluate(NEW)
    assert not target.exists()


def test_a_loaded_model_is_never_fitted_again(path):
    model = nb.load(path)
    for call in (partial(model.update, "~ . + z"), model.step, model.with_cov):
        with pytest.raises(nb.NegbinError, match="a saved model holds none"):
            call(data=table())
