site_name: opgp
site_description: Exact, fast Gaussian processes with operator-valued kernels
strict: true
theme:
  name: readthedocs
  highlightjs: false
# With betterem, the star of an adjoint, as in "T* K T*", does not start emphasis.
markdown_extensions: [tables, fenced_code, pymdownx.betterem]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_source: false
            show_root_heading: true
            heading_level: 3
            merge_init_into_class: true
            docstring_options: {warn_missing_types: false, returns_multiple_items: false}
nav:
  - index.md
  - Tutorials:
      - Multi-task regression: tutorial.md
      - Measurements, counts and labels: mixed.md
      - Forecasting: forecasting.md
      - Kriging with covariates: kriging.md
      - Two fidelities: fidelities.md
      - PyTorch models: gpytorch.md
      - A network with a variational head: variational.md
      - Quantum states: quantum.md
      - Curves and measures: curves-and-measures.md
      - Operator theory: operator-theory.md
  - Manual:
      - regression.md
      - What fit does: fit.md
      - likelihoods.md
      - tables.md
      - saving.md
      - adapters.md
      - kernels.md
      - catalogue.md
      - seasons.md
      - processes.md
      - functions.md
      - ridge.md
      - joint.md
      - tests-and-scores.md
      - quantum-reference.md
      - solvers.md
      - scale.md
  - Reference:
      - api.md
      - from-gpytorch.md
      - limits.md
      - results.md
      - paper.md
      - architecture.md
