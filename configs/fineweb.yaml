# yaml-language-server: $schema=schema.json

# FineWeb's cleaning, for text that you have extracted from English web pages: JSONL or Parquet with a `text` field.
# It needs the `curate` and `language` extras.
#
# It differs from the published recipe in these ways:
# - It detects the language with CLD2.
# - It blocks no domains, unless you add a `blocklist` step.
# - It drops near duplicates across all input. FineWeb does so within each crawl.
# - It drops pages that quote GSM8K's test questions.
output: out/fineweb
sources:
  - {name: crawl, path: data/crawl}
filter: {languages: [en], language_threshold: 0.65}
curate:
  - fineweb
  - decontaminate:
      against:
        - {name: gsm8k, dataset: openai/gsm8k, subset: main, split: test, text_field: question}
  - pii
dedup: near
save_dropped: true
tokenizer:
  path: openai-community/gpt2
