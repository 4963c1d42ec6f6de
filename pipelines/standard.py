"""The standard job, spelled out as Beam transforms. Start from it to build a pipeline of your own.

python pipelines/standard.py CONFIG [Beam's options]

`beam_tok.run(CONFIG)` writes the same shards, and can also resume.
"""

import sys

import apache_beam as beam

import beam_tok


def main(config: str, *beam_args: str) -> None:
    options = beam_tok.pipeline_options(beam_args)
    job = beam_tok.prepare(config)
    with beam.Pipeline(options=options) as pipeline:
        (
            pipeline
            | beam_tok.ReadDocuments(job)
            | beam_tok.Normalize(job)
            | beam_tok.Tokenize(job)
            | beam_tok.Pack(job)
            | beam_tok.WriteShards(job)
        )
    print(f"Wrote {job.read_manifest().totals.tokens:,} tokens to {job.output}")


if __name__ == "__main__":
    main(*sys.argv[1:])
