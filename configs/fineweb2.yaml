# FineWeb-2's recipe, for every language in one pass, from a crawl's WARC files to shuffled shards.
# It needs the `html`, `curate` and `language` extras. docs/languages.md explains it, and lists where it differs.
output: out/fineweb2
sources:
  - name: crawl
    path: data/crawl
    extensions: [.warc.gz, .warc]
    keep_columns: [url, date]
curate:
  # FineWeb-2 used GlotLID: `language: {model: cis-lmu/glotlid}`. With it, `fineweb2` also applies each language's least
  # score. To take only some languages, add `keep: [de, zh, th]`.
  - language: {threshold: 0.65}
  - dedup: {method: near, per: language, count_into: copies}
  - fineweb2
  - pii
  # A page that the crawl held several times is likely to be good, unless it held it a thousand times.
  - repeat: {column: copies, times: {1: 1, 2: 2, 3: 3, 5: 5, 100: 8, 1000: 1}}
tokenizer:
  path: FacebookAI/xlm-roberta-base    # it knows 100 languages; put your model's tokenizer here
shuffle: true
