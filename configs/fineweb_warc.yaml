# yaml-language-server: $schema=schema.json

# FineWeb's recipe, from a crawl's WARC files to shards. It needs the `html`, `curate` and `language` extras.
# FineWeb drops near duplicates within each crawl. To do the same, give each crawl its own source.
#
# It differs from the published recipe in these ways:
# - It extracts text with resiliparse. FineWeb uses `extract: trafilatura`, which is slower and more exact.
# - It detects the language with CLD2.
# - It blocks no domains, unless you add a `blocklist` step.
output: out/fineweb_warc
sources:
  - name: crawl
    path: data/crawl
    extensions: [.warc.gz, .warc]
    keep_columns: [url, date]
filter: {languages: [en], language_threshold: 0.65}
curate: [fineweb, pii]
dedup: {method: near, within: source}
tokenizer:
  path: openai-community/gpt2
