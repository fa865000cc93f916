site_name: privkernels
theme:
  name: material
  font: false  # or every reader's browser would call a font service
  features: [navigation.sections, content.code.copy]
hooks: [docs/hooks.py]
exclude_docs: hooks.py
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            filters: ["!^_(?!_(init|call)__)"]
            show_source: false
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            docstring_options: {warnings: false}
markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}
nav:
  - index.md
  - install.md
  - Tutorials:
      - tutorials/patients.md
      - tutorials/customers.md
      - tutorials/own-loop.md
      - tutorials/epsilon.md
      - recipes.md
  - Differential privacy:
      - glossary.md
      - guarantees.md
      - training.md
      - data.md
      - tables.md
      - report.md
      - language.md
      - accuracy.md
      - correlated.md
      - engine.md
      - trainers.md
      - migration.md
      - distributed.md
  - Other methods and audits:
      - dpcap.md
      - pdsgd.md
      - membership.md
      - cmim.md
      - pkd.md
      - infoscissors.md
  - Kernels:
      - ops.md
      - noise.md
      - gpu.md
      - benchmarks.md
      - architecture.md
  - Reference:
      - api.md
      - commands.md
      - troubleshooting.md
