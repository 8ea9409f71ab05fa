site_name: jeffreys_t
site_description: Objective Bayesian regression on PyMC, with a guard against improper posteriors

# With these two settings and the system's fonts, the site can be read from disk. Only KaTeX needs
# the network; without it, formulas show as TeX.
use_directory_urls: false
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
extra_css:
  - theme/wide.css
  - https://cdn.jsdelivr.net/npm/katex@0.19.1/dist/katex.min.css
extra_javascript:
  - https://cdn.jsdelivr.net/npm/katex@0.19.1/dist/katex.min.js
  - theme/math.js

nav:
  - Start: index.md
  - Models:
      - Coming from elsewhere: coming-from.md
      - The model: model.md
      - Input: input.md
      - Unequal scales: unequal-scales.md
      - Skewed errors: skewed-errors.md
      - Group effects: group-effects.md
      - The guard: guard.md
      - Remedies: remedies.md
  - Results:
      - Checking the assumptions: assumptions.md
      - Outliers: outliers.md
      - Predictions and hypotheses: predictions.md
      - Marginal means, slopes and term tests: effects.md
      - Plots: plots.md
      - Comparing fits: comparison.md
      - Saving and loading: storage.md
  - Other libraries:
      - Working in PyMC: pymc.md
      - scikit-learn: scikit-learn.md
  - Theory and methods:
      - Theory: theory.md
      - Propriety: propriety.md
      - Propriety of scale models: scale-propriety.md
      - Propriety with group effects: group-theory.md
      - Term tests: term-theory.md
      - The sampler: sampler.md
      - Numerical methods: numerics.md
      - Coverage: coverage.md
      - Performance: performance.md
  - Reference:
      - Interface: interface.md
      - Limits: limits.md
      - Architecture: architecture.md

exclude_docs: |
  *.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.arithmatex: {generic: true}
  - pymdownx.superfences:
      custom_fences:
        - name: math
          class: arithmatex
          format: !!python/object/apply:pymdownx.arithmatex.arithmatex_fenced_format
            kwds: {mode: generic}
  - toc:
      permalink: true
      toc_depth: 3
      # The anchors that GitHub makes, Greek letters included.
      slugify: !!python/name:markdown.extensions.toc.slugify_unicode

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_section_style: list
            # `fit` documents the keys of its **options as parameters.
            docstring_options: {warn_unknown_params: false}
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
