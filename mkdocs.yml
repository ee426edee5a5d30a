# `zensical build --strict` makes the manual into a site, in site/.
site_name: fusemlp
site_description: Fast multilayer perceptrons on a CPU

theme:
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]

markdown_extensions: [tables, pymdownx.superfences, { toc: { permalink: true } }]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          # It reads the source, so the engine need not be built.
          paths: [python]
          options:
            docstring_style: numpy
            docstring_options: { warnings: false }
            filters: ["!^_", "!^(values|key|name|has_bias)$"]
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - index.md
  - Start:
      - getting-started.md
      - recipes.md
      - sklearn.md
      - pytorch.md
  - Train:
      - layers-and-outputs.md
      - heads.md
      - training.md
      - defaults.md
      - optimizers.md
      - own-loop.md
      - derivatives.md
      - equations.md
      - tables.md
      - columns.md
      - forecasting.md
      - surrogates.md
      - distributed.md
  - Convert and serve:
      - importing.md
      - saving-and-serving.md
      - ensembles.md
      - quantizing.md
      - c.md
  - Reference:
      - api.md
      - examples.md
      - performance.md
      - platforms.md
      - file-format.md
  - Develop:
      - contributing.md
      - architecture.md
