# FineWeb's cleaning, for text that you have extracted from English web pages: JSONL or Parquet with a `text` field.
# It needs the `curate` and `language` extras. Unlike FineWeb, it tells the language with CLD2, has no list of blocked
# domains (add a `blocklist` step), removes near copies across all that it reads and not crawl by crawl, and drops pages
# that quote GSM8K's test questions.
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
