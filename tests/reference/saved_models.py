"""Keep a file of each kind of model that has none yet, with the numbers of the fit that wrote it.

Run it from the repository's root. A file that is kept is never written again: it stands for the
files that users have.
"""

import json
import sys
from pathlib import Path

import numpy as np

TESTS = Path(__file__).parents[1]
sys.path.insert(0, str(TESTS))

from crossing import MODELS, NEW, Kind, table  # noqa: E402

import negbin as nb  # noqa: E402
from negbin.saving.file import VERSION, plain  # noqa: E402

data = table().reset_index(drop=True)
calls = {name: (kind, data) for name, kind in MODELS.items()}
terms = "y ~ ns(x, 3) + poly(z, 2) + scale(u) + C(g, Sum) + cut(w, 2) + offset(o)"
calls["learned_terms"] = Kind(nb.fit, terms, exposure="w"), data
calls["smooths"] = (
    Kind(nb.hurdle, "y ~ s(x, by=g, k=4) + g + te(u, z, k=3) | s(z, bs='ps', k=5)"),
    data,
)
for name, options in {
    "two_way": {"cluster": ["site", "block"]},
    "absorbed_ml": {"absorb": "site + block", "method": "ml", "cov_type": "HC1"},
}.items():
    calls[name] = Kind(nb.fit, "y ~ x + g", **options), data
calls["smooth_clustered"] = Kind(nb.fit, "y ~ s(x, bs='cr', k=4)", cluster="site"), data
calls["between_groups"] = Kind(nb.fit, "y ~ x + I(site > 4) + (1 + x | site)"), data
calls["mean_leverage"] = Kind(nb.fit, "y ~ x + g", weights="w"), data
calls["trend"] = Kind(nb.fit, "y ~ z + s(x, bs='cr', k=4)", time="site", maxlags=2), data
even = data.assign(y=np.round(5 + data["x"]))
calls["no_variance"] = Kind(nb.fit, "y ~ x + I(site > 4) + (1 | site)", family="poisson"), even
calls["random_quasipoisson"] = Kind(nb.fit, "y ~ x + (1 | site)", family="quasipoisson"), data
calls["aliased"] = Kind(nb.glm_nb, "y ~ I(x + 1e5) + g + twin"), data
calls["separated"] = MODELS["nb2"], data.assign(y=data["y"].where(data["g"] != "c", 0))
calls["poisson_limit"] = MODELS["nb2"], even
calls["no_inflation"] = (
    MODELS["zeroinfl"],
    data.assign(y=data["y"] + 1 - (data.index == 0) * (data["y"] + 1)),
)

folder = TESTS / "data" / "models" / f"version{VERSION}"
folder.mkdir(parents=True, exist_ok=True)
if not (folder / "rows.csv").exists():
    NEW.to_csv(folder / "rows.csv", index=False)
listing = folder / "expected.json"
expected = json.loads(listing.read_text()) if listing.exists() else {}
for name in calls.keys() - expected.keys():
    kind, rows = calls[name]
    fit = kind.fit(rows)
    fit.save(folder / f"{name}.model.json", keep_values=True)
    prediction = fit.get_prediction(NEW)
    numbers = {name: getattr(fit, name) for name in ("params", "bse", "pvalues")}
    numbers |= {"mean": prediction.predicted, "mean_se": prediction.se}
    numbers["variance"] = fit.predict(NEW, "variance")
    expected[name] = {key: plain(values) for key, values in numbers.items()}
lines = (f"{json.dumps(name)}: {json.dumps(expected[name])}" for name in sorted(expected))
listing.write_text("{\n" + ",\n".join(lines) + "\n}\n")

if not (bands := folder / "term_errors.json").exists():
    models = {path.name: nb.load(path) for path in sorted(folder.glob("smooth*.model.json"))}
    errors = {name: plain(it.get_prediction(NEW, which="terms").se) for name, it in models.items()}
    bands.write_text(json.dumps(errors) + "\n")
