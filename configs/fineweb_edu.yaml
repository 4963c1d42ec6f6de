# FineWeb-Edu: the pages of FineWeb that its classifier rates 3 or more on a scale from 0 to 5, once that is rounded.
# It needs the `score` extra, and at this size a GPU. For a trial on a CPU, add --set sources.0.limit=200.
# docs/quality.md says how to start from a crawl of your own, and where this differs from the published corpus.
output: out/fineweb_edu
cache: out/cache  # keeps the scores, so that a run with another threshold computes none again
sources:
  - name: fineweb
    dataset: HuggingFaceFW/fineweb
    subset: sample-10BT
    id_field: id
curate:
  - score: {model: HuggingFaceFW/fineweb-edu-classifier, column: edu}
  - where: ["edu > 2.5"]
tokenizer:
  path: openai-community/gpt2
