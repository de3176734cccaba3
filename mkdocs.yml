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
hooks: [docs/notebook_pages.py]
validation:
  anchors: warn
  omitted_files: warn
nav:
  - Start:
      - Your first run: index.md
      - On Colab: colab.md
  - Lessons:
      - notebooks/1-first-look.md
      - notebooks/2-skew-and-gamma.md
      - notebooks/3-evaluation-leak.md
      - notebooks/4-client-counts.md
      - notebooks/5-your-own-method.md
      - notebooks/6-privacy.md
      - notebooks/7-unlearning.md
      - notebooks/8-attacks-and-defences.md
      - notebooks/9-next-item.md
      - notebooks/10-features-and-ratings.md
      - notebooks/11-silos.md
  - How to:
      - Read your data: data.md
      - Run, resume and recommend: running.md
      - Sweep a grid: sweeps.md
      - Write a paper: paper.md
      - Predict the next item: sequences.md
      - Use features and ratings: features.md
      - Add your own method: extending.md
      - Debug it: debugging.md
      - Choose who takes part: cohorts.md
      - Train on silos: silos.md
      - Keep up with newer data: newer-data.md
      - Attack and defend: robustness.md
      - Compress uploads: compression.md
      - Add privacy: privacy.md
      - Forget users: forgetting.md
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
      - Features and ratings: features-results.md
      - Cohorts and forgetting: cohorts-results.md
      - Privacy: privacy-results.md
      - Ablations: ablations.md
  - The five papers:
      - How to read them: papers/index.md
      - FedRecGEL: papers/fedrecgel.md
      - PFedCLR: papers/pfedclr.md
      - FedAPM: papers/fedapm.md
      - FedDecomp: papers/feddecomp.md
      - Vertical unlearning: papers/unlearning.md
