# `mkdocs build --strict` makes the manual, with the API reference, in build/site.
site_name: tpuinput
site_dir: build/site
nav:
  - index.md
  - Tutorials:
      - tutorials/ranking.md
      - tutorials/retrieval.md
      - tutorials/sequences.md
      - tutorials/criteo.md
      - tutorials/jax.md
  - Guides:
      - guides/features.md
      - guides/histories.md
      - guides/preparing.md
      - guides/limits.md
      - guides/compile-check.md
      - guides/training.md
      - guides/buckets.md
      - guides/launching.md
      - guides/gke.md
      - guides/daily.md
      - guides/serving.md
      - guides/feed.md
      - guides/keras.md
      - guides/tf-keras.md
      - guides/keras-rs.md
      - guides/tensorflow.md
      - guides/tensorflow-sparsecore.md
      - guides/jax.md
      - guides/emulator.md
  - Reference:
      - reference/batches.md
      - reference/configs.md
      - reference/values.md
      - reference/files.md
      - reference/cli.md
      - reference/sparsecore.md
      - reference/decoders.md
      - reference/api.md
      - reference/performance.md
      - reference/hardware.md
      - reference/kernel.md
      - reference/development.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: { warn_missing_types: false }
            filters: ["!^_"]
            inherited_members: true
            merge_init_into_class: true
            show_root_heading: true
            show_source: false
validation:
  anchors: warn
