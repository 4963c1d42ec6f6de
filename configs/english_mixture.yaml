# yaml-language-server: $schema=schema.json

# An English pretraining mixture, with a unigram tokenizer of 32,000 tokens that the run trains first.
# Weights are shares of tokens; `mix: {}` takes the largest mixture that repeats no document.
# Remove each `limit` for a full run.
output: out/english_mixture
sources:
  - name: refinedweb
    dataset: tiiuae/falcon-refinedweb
    text_field: content
    filter: &english {min_chars: 200, max_chars: 10000, languages: [en], language_threshold: 0.8}
    weight: 0.4
    limit: 5000
  - name: wikipedia
    dataset: wikimedia/wikipedia
    subset: 20231101.en
    filter: *english
    weight: 0.2
    limit: 5000
  - name: c4
    dataset: allenai/c4
    subset: en
    filter: *english
    weight: 0.15
    limit: 5000
  - name: slimpajama
    dataset: DKYoon/SlimPajama-6B  # A sample of SlimPajama-627B.
    filter: *english
    weight: 0.15
    limit: 5000
  - name: code
    dataset: codeparrot/codeparrot-clean
    text_field: content
    filter: {min_chars: 200, max_chars: 10000}  # A language filter would drop most code.
    curate: [secrets]
    weight: 0.1
    limit: 5000
tokenizer:
  train: {vocab_size: 32000, model_type: unigram}
mix: {}
pack:
  strategy: concat
  seq_len: 2048
