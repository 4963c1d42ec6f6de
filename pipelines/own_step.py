"""The standard job with a Beam transform of your own: it masks email addresses, and drops placeholder text.

A step that needs only the document is better named under `curate`, where it resumes and is verified.

python pipelines/own_step.py CONFIG [Beam's options]
"""

import re
import sys
from typing import Any

import apache_beam as beam

import beam_tok

ADDRESS = re.compile(r"[\w.+-]{1,64}@[\w-]{1,63}(?:\.[\w-]{1,63})+")


def scrub(document: dict[str, Any]) -> str | None:
    if "lorem ipsum" in document["text"].lower():
        return None
    return ADDRESS.sub("<address>", document["text"])


def main(config: str, *beam_args: str) -> None:
    options = beam_tok.pipeline_options(beam_args)
    job = beam_tok.prepare(config)
    with beam.Pipeline(options=options) as pipeline:
        (
            pipeline
            | beam_tok.ReadDocuments(job)
            | beam_tok.Normalize(job)
            | beam_tok.MapDocuments(job, scrub, reason="placeholder")
            | beam_tok.Tokenize(job)
            | beam_tok.Pack(job)
            | beam_tok.WriteShards(job)
        )
    totals = job.read_manifest().totals
    print(f"Wrote {totals.documents_written:,} documents to {job.output}; dropped: {totals.dropped}")


if __name__ == "__main__":
    main(*sys.argv[1:])
