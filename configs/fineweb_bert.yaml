# FineWeb's 100-billion-token sample for an encoder: one row a document, [CLS] ... [SEP], cut at 512 tokens.
# The tokens that are cut off are counted in the manifest. Remove `limit` to take the whole sample.
output: out/fineweb_bert
sources:
  - name: fineweb
    dataset: HuggingFaceFW/fineweb
    subset: sample-100BT
    id_field: id
    limit: 1000
tokenizer:
  path: google-bert/bert-base-uncased
  max_tokens: 512
pack:
  strategy: none
