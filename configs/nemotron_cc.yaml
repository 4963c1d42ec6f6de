# yaml-language-server: $schema=schema.json

# Nemotron-CC v1, one source for each quality split, so that each has its own shards and counts.
# Download it from Common Crawl (contrib/Nemotron/Nemotron-CC/data-jsonl) to data/nemotron_cc, keeping its folders.
# Its files end in .jsonl.zstd, and in .jsonl.zst in some copies. Remove each `limit` for a full run.
#
# Version 2 is Parquet on the Hub, where you must accept its terms and set HF_TOKEN. For that, use these sources:
#   - {name: high, dataset: nvidia/Nemotron-CC-v2, data_files: ["High-Quality/**/*.parquet"],
#      limit: 200}
#   - {name: high_synthetic, dataset: nvidia/Nemotron-CC-v2, data_files: ["High-Quality-Synthetic/**/*.parquet"],
#      limit: 200}
#   - {name: medium_high, dataset: nvidia/Nemotron-CC-v2, data_files: ["Medium-High-Quality/**/*.parquet"],
#      limit: 200}
#   - {name: medium, dataset: nvidia/Nemotron-CC-v2, data_files: ["Medium-Quality/**/*.parquet"],
#      limit: 200}
output: out/nemotron_cc
sources:
  - name: high
    path: data/nemotron_cc/quality=high/kind=actual
    extensions: [.jsonl.zstd, .jsonl.zst]
    id_field: warc_record_id
    limit: 200
  - name: high_synthetic
    path: data/nemotron_cc/quality=high/kind=synthetic
    extensions: [.jsonl.zstd, .jsonl.zst]
    id_field: warc_record_id
    limit: 200
  - name: medium_high
    path: data/nemotron_cc/quality=medium-high
    extensions: [.jsonl.zstd, .jsonl.zst]
    id_field: warc_record_id
    limit: 200
  - name: medium
    path: data/nemotron_cc/quality=medium
    extensions: [.jsonl.zstd, .jsonl.zst]
    id_field: warc_record_id
    limit: 200
  - name: medium_low
    path: data/nemotron_cc/quality=medium-low
    extensions: [.jsonl.zstd, .jsonl.zst]
    id_field: warc_record_id
    limit: 200
  - name: low
    path: data/nemotron_cc/quality=low/kind=actual
    extensions: [.jsonl.zstd, .jsonl.zst]
    id_field: warc_record_id
    limit: 200
  - name: low_synthetic
    path: data/nemotron_cc/quality=low/kind=synthetic
    extensions: [.jsonl.zstd, .jsonl.zst]
    id_field: warc_record_id
    limit: 200
tokenizer:
  path: openai-community/gpt2
pack:
  strategy: concat
  seq_len: 2048
