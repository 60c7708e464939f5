site_name: dynpg_torch
theme:
  name: material
  font: false
nav:
  - index.md
  - Problems: [tabular.md, files.md, simulators.md, gymnasium.md]
  - Use: [training.md, command-line.md, checkpoints.md, policies.md, runs.md, docker.md]
  - Algorithms:
      - algorithms/index.md
      - algorithms/dynpg.md
      - algorithms/dynac.md
      - algorithms/dynnpg.md
      - algorithms/simpg.md
      - algorithms/pg.md
      - algorithms/npg.md
      - algorithms/hpmd.md
  - Theory: [theory.md, diagnostics.md]
  - Results: [performance.md, results-simulators.md, gallery.md]
  - Reference: [api.md, architecture.md]
markdown_extensions:
  - tables
  - pymdownx.superfences
  - pymdownx.arithmatex: {generic: true}
extra_javascript:
  - https://cdnjs.cloudflare.com/ajax/libs/mathjax/3.2.2/es5/tex-mml-chtml.js
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            heading_level: 3
            docstring_options: {warnings: false}
validation:
  anchors: warn
  omitted_files: warn
