# yaml-language-server: $schema=schema.json

# Six subsets of StarCoder2's extra data: compiler IR, library documentation and Kaggle notebooks.
# Each is a folder of the repository, and only its Parquet files are read. Remove each `limit` for a full run.
output: out/starcoder2_extras
sources:
  - name: ir_cpp
    dataset: bigcode/starcoder2data-extras
    data_files: ["ir_cpp/*.parquet"]
    text_field: content
    limit: 200
  - name: ir_python
    dataset: bigcode/starcoder2data-extras
    data_files: ["ir_python/*.parquet"]
    text_field: content
    limit: 200
  - name: ir_rust
    dataset: bigcode/starcoder2data-extras
    data_files: ["ir_rust/*.parquet"]
    text_field: content
    limit: 200
  - name: ir_low_resource
    dataset: bigcode/starcoder2data-extras
    data_files: ["ir_low_resource/*.parquet"]
    text_field: content
    limit: 200
  - name: documentation
    dataset: bigcode/starcoder2data-extras
    data_files: ["documentation/*.parquet"]
    text_field: content
    block_size: 8MB  # A record here can be 64 MB, so small blocks keep the memory down.
    limit: 200
  - name: kaggle
    dataset: bigcode/starcoder2data-extras
    data_files: ["kaggle/*.parquet"]
    text_field: content
    limit: 200
curate: [secrets]
tokenizer:
  path: openai-community/gpt2
pack:
  strategy: best_fit
  seq_len: 4096
