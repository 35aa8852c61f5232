site_name: mpbench
site_dir: build/site
strict: true
use_directory_urls: false # so that the site opens from a folder, with no server
hooks: [scripts/site_links.py]
not_in_nav: /repository/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
extra_css: [site.css]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # GitHub's anchors, so that one link serves in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Guides:
      - guides/choose-a-format.md
      - guides/rescue-a-model.md
      - guides/train-in-fp8.md
      - guides/try-your-own-arithmetic.md
      - guides/size-an-accumulator.md
      - guides/run-on-a-cluster.md
  - Reference:
      - glossary.md
      - commands.md
      - api.md
      - Number formats:
          - arithmetic.md
          - formats.md
          - own-arithmetic.md
          - tensor-cores.md
          - operators.md
      - Experiments:
          - suites.md
          - python.md
          - data.md
          - tasks.md
          - analysis.md
          - reports.md
          - scaling-up.md
      - Models:
          - converting.md
          - post-training.md
          - training.md
          - deploying.md
          - mptorch.md
      - Hardware:
          - to-a-chip.md
          - accumulators.md
          - integer-layers.md
          - vectors.md
      - The project:
          - performance.md
          - plugins.md
          - architecture.md
