# yaml-language-server: $schema=schema.json

# The config that `make sample` runs. It curates a small crawl and some source code, trains a tokenizer on them, and
# writes packed shards. pipelines/sample_corpus.py and sample_formats.py make the input from Python's standard library.
output: out/sample
sources:
  - {name: crawl, path: out/formats/crawl.warc.gz, curate: [gopher_quality: {min_alpha_words: 0.6}, pii]}
  - {name: code, path: out/stdlib/code.jsonl, curate: [code, secrets, pii]}
dedup: near
tokenizer:
  train: {vocab_size: 8000, sample_size: 3MB}
validation: {fraction: 0.02}
pack: {strategy: tight, seq_len: 512}
