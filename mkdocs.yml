site_name: fedjax-rec
site_dir: build/site
exclude_docs: |
  *.py
  __pycache__/
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_signature_annotations: true
            separate_signature: true
            members_order: source
            filters: ["!^_"]
hooks: [docs/make_reference.py]
validation:
  anchors: warn
  omitted_files: warn
nav:
  - Start:
      - Your first run: index.md
      - On Colab: colab.md
  - How to:
      - Read your data: data.md
      - Run, resume and recommend: running.md
      - Sweep a grid: sweeps.md
      - Write a paper: paper.md
      - Add your own method: extending.md
      - Attack and defend: robustness.md
      - Compress uploads: compression.md
      - Add privacy: privacy.md
      - Measure skew and γ: theory.md
      - Use more devices: scale.md
      - Erase a party: vertical.md
  - Reference:
      - Methods: methods.md
      - Splits and metrics: evaluation.md
      - Keys: keys.md
      - Python: reference.md
      - Glossary: glossary.md
      - Architecture: architecture.md
  - Results:
      - Accuracy: comparison.md
      - Speed: speed.md
      - Privacy: privacy-results.md
      - SAM, calibration and γ: findings.md
      - Unlearning: vertical-results.md
