# What `make sample` runs: a raw crawl and source code become curated, packed shards, with a tokenizer trained on them.
# sample_corpus.py and sample_formats.py in pipelines/ make the input from Python's standard library.
output: out/sample
sources:
  - {name: crawl, path: out/formats/crawl.warc.gz, curate: [gopher_quality: {min_alpha_words: 0.6}, pii]}
  - {name: code, path: out/stdlib/code.jsonl, curate: [code, secrets, pii]}
dedup: near
tokenizer:
  train: {vocab_size: 8000, sample_size: 3MB}
validation: {fraction: 0.02}
pack: {strategy: tight, seq_len: 512}
