# yaml-language-server: $schema=schema.json

# DCLM-Baseline, from a crawl's WARC files to shuffled shards. It needs the `html` and `curate` extras, and two models:
#   curl --create-dirs -o models/lid.176.bin https://dl.fbaipublicfiles.com/fasttext/supervised-models/lid.176.bin
#   hf download mlfoundations/fasttext-oh-eli5 openhermes_reddit_eli5_vs_rw_v2_bigram_200k_train.bin --local-dir models
# The tests run it with small models in their place. It has not been run with the real ones.
#
# It differs from the published recipe in these ways:
# - It doesn't filter by URL, and doesn't remove URLs, IP addresses or runs of blank lines from the text.
# - It lacks RefinedWeb's rules for single lines, which remove counters, lines in capitals and the like.
# - It asks for two different stop words in lower case, where DCLM accepts any two.
# - Its repetition rules don't count the first copy of a line, paragraph or n-gram, so they are less strict.
# - It looks for repeated passages in the whole corpus. DCLM compares only within a shard, and so removes less.
output: out/dclm
sources:
  - name: crawl
    path: data/crawl
    extensions: [.warc.gz, .warc]
    extract: resiliparse
    keep_columns: [url]
curate:
  # - blocklist: {domains: banned_domains.txt}
  - fasttext: {model: models/lid.176.bin, label: en, min: 0.65}
  # DCLM's limit is 0.8, but it splits words at spaces. This step counts punctuation marks as words, so its limit is lower.
  - gopher_quality: {min_alpha_words: 0.65}
  - gopher_repetition
  - repeated_passages: {words: 13, threshold: 0.8}
  - fasttext: {model: models/openhermes_reddit_eli5_vs_rw_v2_bigram_200k_train.bin, label: hq, column: quality}
  - where: ["quality >= 0.018112"]  # This cutoff kept the best tenth of DCLM's own input.
tokenizer:
  path: EleutherAI/gpt-neox-20b
pack: {seq_len: 2049}
shuffle: true
