site_name: oodscope
site_description: Compare out-of-distribution image detectors, and audit the images that they flag
use_directory_urls: false # The built site also opens from a directory, without a server.

theme:
  name: material
  font: false # The default fonts are loaded from Google's servers.
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - toc:
      permalink: true
      toc_depth: 3
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.snippets:
      base_path: !relative $config_dir
      check_paths: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [core, dashboard]
          options:
            allow_inspection: false # Read the source, and do not import torch.
            docstring_style: google
            docstring_section_style: list
            filters: ["!^_"]
            members_order: source
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_signature_annotations: true
            show_source: false

nav:
  - Home: index.md
  - Getting started: getting-started.md
  - Comparing detectors:
      - Evaluate your own detector: guides/comparing-detectors.md
      - Evaluation for a paper: guides/paper-evaluation.md
      - Use oodscope from Python: guides/python.md
      - The Explorer: guides/explorer.md
      - Find where a detector fails: guides/slices.md
      - Large studies and Ray: guides/large-studies.md
      - GPUs: gpu.md
  - Auditing images:
      - Audit new images: guides/auditing.md
      - Estimate quality without an OOD set: guides/selecting.md
      - Review flagged images: guides/reviewing.md
      - Check a dataset: guides/checking.md
      - Find small defects: guides/defects.md
  - Deploying:
      - Deploy a guard: guides/guard.md
      - Remote access: guides/remote-access.md
  - Teaching:
      - Give a workshop: guides/workshop.md
  - Reference:
      - Commands: reference/commands.md
      - Study file: reference/study-file.md
      - Python inputs: reference/python-inputs.md
      - Data formats: reference/data-formats.md
      - Models and training: reference/models.md
      - Detectors: reference/detectors.md
      - Custom detectors: reference/custom-detectors.md
      - Metrics and significance tests: reference/metrics.md
      - Flags and diagnoses: reference/flags.md
      - Dashboard: reference/dashboard.md
      - Glossary: reference/glossary.md
  - API reference:
      - oodscope: api/oodscope.md
      - oodscope.analysis: api/analysis.md
      - Figures: api/figures.md
      - Report: api/report.md
  - Results:
      - Public benchmarks: results.md
      - Audit quality: audit-results.md
  - Performance: performance.md
  - Architecture: architecture.md
