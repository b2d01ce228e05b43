site_name: negbin
site_description: Negative binomial regression for Python

nav:
  - Getting started: index.md
  - Recipes: recipes.md
  - Coming from R: from-r.md
  - Coming from statsmodels or Stata: from-statsmodels.md
  - Guide:
      - Formulas: formulas.md
      - Data: data.md
      - Choosing a model: models.md
      - Tests and intervals: inference.md
      - Prediction and effects: prediction.md
      - Tables for papers: tables.md
      - Diagnostics and plots: diagnostics.md
      - Grouped data: groups.md
      - Mixed models: mixed.md
      - Smooths (GAMs): smooths.md
      - Many responses: many.md
      - Dask and tensors: scale.md
      - Saving and serving: saving.md
      - scikit-learn: sklearn.md
  - Look up:
      - Reference: reference.md
      - Limits: limits.md
      - Benchmarks: benchmarks.md
      - The file format: file-format.md
  - How it works:
      - The negative binomial fit: method.md
      - Other families and zeros: method-families.md
      - Standard errors and tests: method-inference.md
      - Predictions: method-prediction.md
      - Model checks: method-checks.md
      - Absorbed effects: method-effects.md
      - Mixed models: method-mixed.md
      - Smooths: method-smooths.md
      - Many responses: method-many.md
      - Penalties: method-penalties.md
      - Architecture: architecture.md

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

exclude_docs: "*.py"

validation:
  omitted_files: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_section_style: list
            heading_level: 3
            inherited_members: true
            show_bases: false
            show_root_heading: true
            show_source: false

markdown_extensions:
  - pymdownx.arithmatex: { generic: true }
  - pymdownx.highlight: { pygments_lang_class: true }
  - pymdownx.superfences
  - toc: { permalink: true }

extra_javascript:
  - https://cdn.jsdelivr.net/npm/mathjax@3.2.2/es5/tex-svg.js

extra_css: [style.css]
