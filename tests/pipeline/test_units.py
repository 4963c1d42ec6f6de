import pytest
from hypothesis import given
from hypothesis import strategies as st

from beam_tok.block import File
from beam_tok.config import Config, SourceConfig
from beam_tok.pipeline.plan.model import cut_units, decode_unit, default_block_size, encode_unit, fitted_block_size

SOURCE = SourceConfig(name="s")
MB = 10**6


def files_of(sizes, compression="none"):
    return [File(f"/data/{n:06}", f"{n:06}", size, "v", "jsonl", compression) for n, size in enumerate(sizes)]


@given(st.lists(st.integers(0, 100) | st.integers(0, 200 * MB), min_size=1, max_size=30))
def test_units_cover_each_byte_once_and_in_order(sizes):
    files = files_of(sizes)
    units = cut_units(files, SOURCE, 1, 32 * MB)
    reached = {}
    for span in (span for unit in units for span in unit.spans):
        assert span.start == reached.get(span.file, 0)
        reached[span.file] = span.file.size if span.end is None else span.end
    assert list(reached.items()) == [(file, file.size) for file in files]
    assert all(unit.size <= 32 * MB for unit in units)
    assert [decode_unit(encode_unit(unit)) for unit in units] == units


def test_compressed_crawl_files_are_not_grouped_by_their_stored_size():
    crawl = [file._replace(format="warc") for file in files_of([7 * MB] * 8, "gzip")]
    assert [len(unit.spans) for unit in cut_units(crawl, SOURCE, 1.1, 128 * MB)] == [4, 4]


def test_a_big_file_is_shared_and_small_ones_are_grouped():
    assert len(cut_units(files_of([5000 * MB]), SOURCE, 1, 32 * MB)) == 157
    assert len(cut_units(files_of([5000 * MB], "gzip"), SOURCE, 1, 32 * MB)) == 1
    assert len(cut_units(files_of([32_000] * 10_000), SOURCE, 1, 32 * MB)) == 10


def test_the_default_block_grows_past_100_gb():
    sizes = [default_block_size(gigabytes * 10**9) // MB for gigabytes in (1, 100, 101, 400, 1100, 1700, 100_000)]
    assert sizes == [32, 32, 64, 64, 128, 256, 256]


@pytest.mark.parametrize(
    ("source", "whole", "seq_len", "expected"),
    [
        (1, 1, 2048, 4),
        (200, 200, 2048, 4),
        (300, 300, 2048, 8),
        (600, 600, 2048, 16),
        (1100, 1100, 2048, 32),
        (200, 1500, 2048, 4),  # as it is alone, so that the two runs can share a cache
        (200, 50_000, 2048, 32),
        (200, 200, 8192, 4),
        (200, 200, 32_768, 16),
    ],
)
def test_a_small_input_gets_smaller_blocks(source, whole, seq_len, expected):
    config = Config.model_validate({"pack": {"seq_len": seq_len}})
    assert fitted_block_size(32 * MB, source * MB, whole * MB, config) == expected * MB
