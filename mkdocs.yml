site_name: odeflow
site_description: Neural ODEs for PyTorch
strict: true
theme:
  name: readthedocs
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            show_docstring_examples: true
            docstring_section_style: list
markdown_extensions:
  - tables
  - pymdownx.superfences
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Getting started: index.md
  - Solving:
      - solving.md
      - methods.md
      - gradients.md
      - backends.md
      - native.md
      - events.md
      - signals.md
      - noise.md
      - plots.md
      - torchdiffeq.md
  - Models:
      - time-series.md
      - forecaster.md
      - equations.md
      - estimation.md
      - flows.md
      - density.md
      - tables.md
      - model-format.md
  - The paper:
      - paper.md
      - mnist.md
      - spirals.md
      - ode-limits.md
  - Reference:
      - api.md
      - benchmarks.md
      - architecture.md
