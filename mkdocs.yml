site_name: fedwitness
site_description: Accountable federated learning on Flower.
site_dir: build/site
use_directory_urls: false  # so that the site also opens from the disk

theme:
  name: readthedocs
  highlightjs: false  # it would come from another host, and the site loads nothing from any
  navigation_depth: 3
extra_css: [site.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # as GitHub does

hooks: [scripts/mkdocs_hooks.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_section_style: list
            heading_level: 3
            members: false
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - index.md
  - Tutorial: tutorial.md
  - How-to guides:
      - Train:
          - how-to/ways-to-run.md
          - how-to/flower-apps.md
          - how-to/any-model.md
          - how-to/simulation.md
          - how-to/sweeps.md
          - how-to/research.md
          - how-to/synthesis.md
      - Operate:
          - how-to/deployment.md
          - how-to/site-terms.md
          - how-to/own-apps.md
          - how-to/docker.md
          - how-to/release.md
          - how-to/troubleshooting.md
      - Trace and certify:
          - how-to/tracing.md
          - how-to/inconclusive.md
          - how-to/black-box.md
          - how-to/endpoints.md
          - how-to/text.md
          - how-to/bundles.md
          - how-to/certify.md
          - how-to/attack.md
  - Reference:
      - reference/command-line.md
      - reference/configuration.md
      - reference/api.md
      - reference/data-and-models.md
      - reference/suspect-files.md
      - reference/architectures.md
      - reference/layouts.md
      - reference/run-folder.md
      - reference/reports.md
      - reference/benchmarks.md
      - reference/glossary.md
  - Explanation:
      - explanation/threat-model.md
      - explanation/site-security.md
      - explanation/watermark.md
      - explanation/escape.md
      - explanation/robustness.md
      - explanation/distillation.md
      - explanation/aggregation.md
      - explanation/certificates.md
      - explanation/secure-sums.md
      - explanation/privacy.md
      - explanation/architecture.md
