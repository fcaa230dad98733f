site_name: specjit
site_description: A specialization cache for JAX
strict: true
validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn
exclude_docs: |
  make_reasons.py
  __pycache__/
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, search.highlight]
markdown_extensions: [pymdownx.highlight, pymdownx.superfences, tables, toc]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            separate_signature: true
            show_overloads: false
            members_order: source
            filters: ["!^_", "!^keyed_parts$"]
nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - How-to guides:
      - migrating.md
      - recompiles.md
      - state.md
      - segments.md
      - shapes.md
      - buckets.md
      - persistence.md
      - run.md
      - deploying.md
      - debugging.md
      - control-flow.md
  - Explanations:
      - guide.md
      - facts.md
      - loops.md
      - masks.md
      - lengths.md
      - store.md
  - Reference:
      - api.md
      - commands.md
      - differences.md
      - formats.md
      - reasons.md
      - performance.md
  - For contributors:
      - architecture.md
