site_name: rlstats
site_dir: site
strict: true
theme:
  name: readthedocs
  highlightjs: false
extra_css: [tables.css]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions: [tables, mkdocs-click]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: null
            show_root_heading: true
            show_source: false
            show_if_no_docstring: true
            members_order: source
            filters: ["!^_"]
nav:
  - index.md
  - Tutorials:
      - tutorials/robot.md
      - tutorials/offline-rl.md
  - Guides:
      - guides/datasets.md
      - guides/checking.md
      - guides/reports.md
      - guides/copying.md
      - guides/fitting.md
      - guides/robots.md
      - guides/cameras.md
      - guides/loading.md
      - guides/sampling.md
      - guides/trainers.md
      - guides/applying.md
      - guides/deploying.md
      - guides/online.md
      - guides/rlds.md
      - guides/remote.md
      - guides/clusters.md
  - comparison.md
  - Reference:
      - reference/commands.md
      - reference/python.md
      - reference/presets.md
      - reference/layouts.md
      - reference/descriptions.md
      - reference/inputs.md
      - reference/choosing.md
      - reference/remote.md
      - reference/rlds.md
      - reference/cameras.md
      - reference/fitting.md
      - reference/findings.md
      - reference/writing.md
      - reference/copies.md
      - reference/loader.md
      - reference/sampling.md
      - reference/trainers.md
      - reference/online.md
      - reference/clusters.md
      - reference/formats.md
      - reference/guarantees.md
      - reference/performance.md
  - architecture.md
  - releases.md
