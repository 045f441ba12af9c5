site_name: jaxext
site_description: Faster JAX on a CPU, kernels that differentiate themselves, and memory budgets.

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

nav:
  - index.md
  - Tutorials:
      - tutorials/speed.md
      - tutorials/kernel.md
      - tutorials/memory.md
      - recipes.md
  - Speed: [fuse.md, switch.md]
  - Memory: [budgets.md, scan.md, axes.md, layers.md]
  - Kernels: [kernels.md, primitives.md, gradients.md, ops.md, operations.md, extending.md]
  - Where it runs: [backends.md, platforms.md, accelerators.md]
  - Coming from: [pallas.md, haliax.md]
  - Reference: [api.md, glossary.md, benchmarks.md, architecture.md]

validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            force_inspection: true # Many functions of `jaxext.axes` are made when it is imported.
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            show_if_no_docstring: true
            separate_signature: true
            show_signature_annotations: true
            merge_init_into_class: true
            inherited_members: true
            filters: ["!^_", "!^(count|index|tree_flatten|tree_unflatten)$"]
