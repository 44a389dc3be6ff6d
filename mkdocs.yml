site_name: Lanewise
site_description: Memory-bound tensor kernels at the speed of a copy, on any shape
exclude_docs: hooks.py
hooks: [docs/hooks.py]
watch: [README.md, CONTRIBUTING.md, CHANGELOG.md, src]
validation:
  anchors: warn

nav:
  - index.md
  - Using it: [operations.md, recipes.md, coming-from-numpy.md, layouts.md, fusion.md, indexing.md, reductions.md, nn.md, quantisation.md, sorting.md, order-statistics.md, serving.md, command-line.md]
  - Frameworks: [torch.md, cupy.md, jax.md, dask.md, onednn.md]
  - Facts: [reference.md, performance.md, measurements.md, accuracy.md, limits.md, devices.md, cpu.md, changelog.md]
  - Inside: [architecture.md, contributing.md]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_options: { warn_missing_types: false }
            filters: ["!^_", "^__call__$", "!^(spans|for_shape|view|with_padding|over)$"]
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false
