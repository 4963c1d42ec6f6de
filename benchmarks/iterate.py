"""Read an output once through the shuffling iterator, on one core: python -m benchmarks.iterate OUT"""

import json
import time

import click

from beam_tok.errors import BeamTokError
from beam_tok.output.dataset import open_dataset


@click.command(help=__doc__)
@click.argument("output")
def main(output: str) -> None:
    start = time.perf_counter()
    try:
        dataset = open_dataset(output)
        ids = sum(len(row["input_ids"]) for row in dataset.stream(seed=0))
    except BeamTokError as error:
        raise click.ClickException(str(error)) from None
    seconds = time.perf_counter() - start
    padding = sum(shard.padding for shard in dataset.manifest.shards if shard.split == "train")
    print(json.dumps({"tokens": ids - padding, "seconds": round(seconds, 3)}))


if __name__ == "__main__":
    main()
