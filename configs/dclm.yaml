# DCLM-Baseline, from a crawl's WARC files to shuffled shards. It needs the `html` and `curate` extras, and two models:
#   curl --create-dirs -o models/lid.176.bin https://dl.fbaipublicfiles.com/fasttext/supervised-models/lid.176.bin
#   hf download mlfoundations/fasttext-oh-eli5 openhermes_reddit_eli5_vs_rw_v2_bigram_200k_train.bin --local-dir models
# Unlike DCLM, it has no filter on URLs, and lacks RefinedWeb's rules for single lines. docs/quality.md lists all differences.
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
  # DCLM asks for letters in 0.8 of the words between spaces. This step also counts each punctuation mark as a word.
  - gopher_quality: {min_alpha_words: 0.65}
  - gopher_repetition
  - repeated_passages: {words: 13, threshold: 0.8}
  - fasttext: {model: models/openhermes_reddit_eli5_vs_rw_v2_bigram_200k_train.bin, label: hq, column: quality}
  - where: ["quality >= 0.018112"]    # the best tenth of DCLM's pool
tokenizer:
  path: EleutherAI/gpt-neox-20b
pack: {seq_len: 2049}
shuffle: true
