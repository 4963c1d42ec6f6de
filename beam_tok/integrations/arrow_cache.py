"""Loading an output's Parquet files as a `datasets.Dataset`, through an Arrow file in that library's cache."""

import os
from collections.abc import Iterator, Sequence

import datasets

from beam_tok.output.manifest import StoredFile
from beam_tok.output.reader import Output, digest_of_files
from beam_tok.storage.files import write_local
from beam_tok.storage.permissions import make_private, own_name


def load_files(output: Output, files: Sequence[StoredFile]) -> datasets.Dataset:
    """Return the files as one dataset. Unlike `datasets.load_dataset`, this checks digests, and caches by content."""
    cache = os.path.join(datasets.config.HF_DATASETS_CACHE, own_name("beam_tok"))
    path = os.path.join(cache, f"{digest_of_files(files)}.arrow")
    if not os.path.exists(path):
        make_private(cache)
        write_local(path, _arrow_stream(output, files), temporary_folder=cache)
    return datasets.Dataset.from_file(path)


def _arrow_stream(output: Output, files: Sequence[StoredFile]) -> Iterator[memoryview]:
    for number, stored in enumerate(files):
        table = output.read(stored)
        if number == 0:
            yield memoryview(table.schema.serialize())
        yield from (memoryview(batch.serialize()) for batch in table.to_batches())
