# yaml-language-server: $schema=schema.json

# US National Science Foundation awards. Each document is a title and an abstract, and its id is the award number.
# It expects NSF's award records, with NSF's field names, as Parquet files in data/nsf_awards.
# A provenance.json beside them is skipped. Remove `limit` for a full run.
output: out/nsf_awards
sources:
  - name: nsf_awards
    path: data/nsf_awards
    extensions: [.parquet]
    text_field: [awd_titl_txt, awd_abstract_narration]
    id_field: awd_id
    limit: 1000
filter:
  min_chars: 200  # Many awards have a title and no abstract.
tokenizer:
  path: openai-community/gpt2
pack:
  strategy: best_fit
  seq_len: 2048
