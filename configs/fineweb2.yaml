# yaml-language-server: $schema=schema.json

# FineWeb-2's recipe for all languages at once, from a crawl's WARC files to shuffled shards.
# It needs the `html`, `curate` and `language` extras.
#
# It differs from the published recipe in these ways:
# - It keeps English, and cleans it by FineWeb's rules.
# - It blocks no domains, unless you add a `blocklist` step.
# - It extracts text with resiliparse. FineWeb-2 uses trafilatura, which you get with `extract: trafilatura`.
# - It detects about 160 languages with CLD2. FineWeb-2 detects about 2,000 with GlotLID.
# - It drops a near duplicate only if a similar page is kept. FineWeb-2 joins chains of them, so its groups are larger.
# - It splits words with other libraries, so a few pages are judged differently.
# - It doesn't repair mojibake, or remove lines that hold only `|`.
# - It repeats pages itself, where FineWeb-2 only stores each group's size. Remove `repeat` to get each page once.
output: out/fineweb2
sources:
  - name: crawl
    path: data/crawl
    extensions: [.warc.gz, .warc]
    keep_columns: [url, date]
curate:
  # To use GlotLID, write `language: {model: cis-lmu/glotlid}`. `fineweb2` then also applies each language's minimum
  # score. To keep only some languages, add `keep: [de, zh, th]`.
  - language: {threshold: 0.65}
  - dedup: {method: near, per: language, count_into: copies}
  - fineweb2
  - pii
  # Pages with several duplicates tend to be good, so they are repeated. Pages with a thousand or more are not.
  - repeat: {column: copies, times: {1: 1, 2: 2, 3: 3, 5: 5, 100: 8, 1000: 1}}
tokenizer:
  path: FacebookAI/xlm-roberta-base  # This one covers 100 languages. Replace it with your model's tokenizer.
shuffle: true
