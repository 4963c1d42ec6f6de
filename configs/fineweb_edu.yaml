# yaml-language-server: $schema=schema.json

# FineWeb-Edu: the pages of FineWeb whose educational score, on a scale from 0 to 5, rounds to 3 or more.
# It needs the `score` extra, and at this size a GPU. For a trial on a CPU, add --set sources.0.limit=200.
# The tests run it with a small model in the classifier's place. It has not been run with the real one.
#
# The published corpus covers all of FineWeb; change `subset` to read more than this sample. It was scored in bfloat16,
# and a CPU scores in float32, so a page that is very close to the cutoff may fall on the other side.
output: out/fineweb_edu
cache: out/cache  # Keeps the scores, so that you can try another cutoff without scoring again.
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
