# What `make sample` runs: filter the prose and source of Python's standard library, train a tokenizer, and pack.
# `python pipelines/sample_corpus.py out/stdlib` writes the input.
output: out/sample
sources:
  - name: prose
    path: out/stdlib/prose.jsonl
  - name: code
    path: out/stdlib/code.jsonl
filter:
  min_chars: 200
dedup: exact
tokenizer:
  train: {vocab_size: 8000, sample_size: 3MB}
validation: {fraction: 0.02}
pack: {strategy: tight, seq_len: 512}
