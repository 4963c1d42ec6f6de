site_name: beam_tok
site_description: Turn raw text into token shards for training language models.

theme:
  name: material
  font: false  # the theme would otherwise load its fonts from Google
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

extra_css: [site.css]

plugins:
  - search:
      # Dots divide words too, so that `seq_len` finds `pack.seq_len`.
      separator: '[\s\-.,:=()\[\]{}"`/]+'

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

# With --strict, each of these fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Install: index.md
  - Guides:
      - guides/folder.md
      - guides/crawl.md
      - guides/languages.md
      - guides/quality.md
      - guides/code.md
      - guides/fine-tuning.md
      - guides/training.md
      - guides/cluster.md
  - Reference:
      - config.md
      - steps.md
      - commands.md
      - python.md
      - Input: [sources.md, crawls.md, archives.md, hub.md, storage.md]
      - Processing: [cleaning.md, dedup.md, mixing.md, tokenizers.md, chat.md]
      - Output: [output.md, training.md, exports.md, takedowns.md]
      - Running: [runners.md, slurm.md, spark.md, flink.md, dataflow.md, dagster.md]
  - Project:
      - performance.md
      - architecture.md
      - contributing.md
