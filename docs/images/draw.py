"""Draw the figures of the README and the manual. Run it from the top of the repository."""

import os
import re
from pathlib import Path

import matplotlib.pyplot as plt

import negbin as nb

fit = nb.fit("Days ~ Eth + Sex + Age + Lrn", nb.datasets.quine())
figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.4), layout="constrained")
fit.plot.coefficients(ax=left)
fit.plot.rootogram(ax=right)
figure.savefig("docs/images/quine.png", dpi=130)

roads = nb.datasets.seatbelts().eval("t = year + (month - 0.5) / 12")
formula = "DriversKilled ~ law + s(t, k=20) + s(month, bs='cc')"
trend, _ = nb.fit(formula, roads, knots={"month": (0.5, 12.5)}).plot.smooths()
trend.figure.savefig("docs/images/smooths.png", dpi=130)

# These pages' own code saves their figures, in the working directory.
pages = [Path(f"docs/{name}.md").read_text("utf-8") for name in ("recipes", "diagnostics")]
os.chdir("docs/images")
for page in pages:
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
