# yaml-language-server: $schema=schema.json

# FineWeb's 100-billion-token sample for an encoder: rows of [CLS] ... [SEP], of up to 512 tokens.
# A longer document is split into several rows, so no token is lost. For a trial, add --set sources.0.limit=1000.
output: out/fineweb_bert
sources:
  - name: fineweb
    dataset: HuggingFaceFW/fineweb
    subset: sample-100BT
    id_field: id
tokenizer:
  path: google-bert/bert-base-uncased
  max_tokens: 512
  overflow: split
pack:
  strategy: none
