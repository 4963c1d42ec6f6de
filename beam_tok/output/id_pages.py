"""Writing the Parquet pages of columns of ids and of loss masks, in as little as half of Arrow's time.

Arrow spends its time on levels for each id, and on compressing four bytes for each. Here a row group gets a
dictionary of its ids, and the pages hold indices of two whole bytes, which zstd compresses faster and better. That is
Parquet's ordinary dictionary encoding, which every reader knows. BYTE_STREAM_SPLIT would be as fast with no code of
ours, but Spark can't read it.

Arrow still writes the other columns and the footer, with empty lists in the place of the ids. The numbers of the
fields below are those of parquet.thrift.
"""

import io
import zlib
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import pyarrow as pa

from beam_tok.arrays import Ints
from beam_tok.block import Tokens
from beam_tok.output import thrift
from beam_tok.output.thrift import I32, I64, LIST, STRUCT, Struct, varint

ZSTD_LEVEL = 1

_MAGIC = b"PAR1"
_PAGE_IDS = 1 << 19
_PLAIN, _RLE, _RLE_DICTIONARY = 0, 3, 8
_DATA_PAGE, _DICTIONARY_PAGE = 0, 2

_ROW_GROUPS = 4  # of FileMetaData
_COLUMNS, _GROUP_SIZE, _GROUP_OFFSET, _GROUP_STORED_SIZE = 1, 2, 5, 6  # of RowGroup
_CHUNK_OFFSET, _METADATA = 2, 3  # of ColumnChunk
# Of ColumnMetaData:
_TYPE, _ENCODINGS, _PATH, _CODEC, _VALUES, _SIZE, _STORED_SIZE, _DATA_OFFSET, _DICTIONARY_OFFSET = *range(1, 8), 9, 11


def with_ids(file: pa.Buffer, groups: Iterable[Mapping[str, Tokens]]) -> pa.Buffer:
    """Copy a Parquet file, and put these ids into the named columns of each row group. No row may be empty."""
    footer_size = int.from_bytes(file[-8:-4], "little")
    footer = thrift.decode(io.BytesIO(file[-8 - footer_size : -8]))
    sink = pa.BufferOutputStream()
    sink.write(_MAGIC)
    for group, ids in zip(footer[_ROW_GROUPS][1][1], groups, strict=True):
        start, size = sink.tell(), 0
        for chunk in group[_COLUMNS][1][1]:
            column = chunk[_METADATA][1]
            if (name := column[_PATH][1][1][0].decode()) in ids:
                column = {field: column[field] for field in (_TYPE, _PATH, _CODEC)} | _write_chunk(sink, ids[name])
            else:
                stored = file.slice(column[_DATA_OFFSET][1], column[_STORED_SIZE][1])
                column[_DATA_OFFSET] = I64, sink.tell()
                sink.write(stored)
            chunk |= {_CHUNK_OFFSET: (I64, 0), _METADATA: (STRUCT, column)}
            size += column[_SIZE][1]
        group |= {_GROUP_SIZE: (I64, size), _GROUP_OFFSET: (I64, start), _GROUP_STORED_SIZE: (I64, sink.tell() - start)}
    encoded = thrift.encode(footer)
    sink.write(encoded + len(encoded).to_bytes(4, "little") + _MAGIC)
    return sink.getvalue()


def _write_chunk(sink: pa.NativeFile, tokens: Tokens) -> Struct:
    """Write one column of a row group, and return the fields of its metadata that describe the pages."""
    starts, size = [], 0
    codec = pa.Codec("zstd", ZSTD_LEVEL)
    for header, content in _pages(tokens):
        stored = codec.compress(content)
        checksum = int(np.uint32(zlib.crc32(stored)).view(np.int32))
        encoded = thrift.encode(header | {2: (I32, len(content)), 3: (I32, len(stored)), 4: (I32, checksum)})
        starts.append(sink.tell())
        size += len(encoded) + len(content)
        sink.write(encoded)
        sink.write(stored)
    has_dictionary = tokens.ids.dtype != bool
    return {
        _ENCODINGS: (LIST, (I32, [_PLAIN, _RLE, *[_RLE_DICTIONARY] * has_dictionary])),
        _VALUES: (I64, len(tokens.ids)),
        _SIZE: (I64, size),
        _STORED_SIZE: (I64, sink.tell() - starts[0]),
        _DATA_OFFSET: (I64, starts[has_dictionary]),
        **({_DICTIONARY_OFFSET: (I64, starts[0])} if has_dictionary else {}),
    }


def _pages(tokens: Tokens) -> Iterator[tuple[Struct, bytes]]:
    """Yield the dictionary's page and then the data pages, each with the part of its header that gives its kind.

    A mask has no dictionary. Its pages hold a bit for each value.
    """
    values: Ints = tokens.ids
    encoding = _PLAIN
    if values.dtype != bool:
        (dictionary, values), encoding = _dictionary_encode(values), _RLE_DICTIONARY
        yield {1: (I32, _DICTIONARY_PAGE), 7: _integers(len(dictionary), _PLAIN)}, dictionary.astype("<i4").tobytes()
    continues_row = np.ones(len(values), bool)
    continues_row[tokens.offsets[:-1]] = False
    for start in range(0, len(values), _PAGE_IDS):
        own = values[start : start + _PAGE_IDS]
        octets = varint((len(own) + 7) // 8 << 1 | 1)  # the header of a bit-packed run, which has groups of 8 values
        repetition = octets + np.packbits(continues_row[start : start + _PAGE_IDS], bitorder="little").tobytes()
        definition = varint(len(own) << 1) + b"\1"  # one run, since every id is there
        levels = [len(each).to_bytes(4, "little") + each for each in (repetition, definition)]
        if encoding == _PLAIN:
            stored: list[bytes | memoryview] = [np.packbits(own, bitorder="little").data]
        else:
            stored = [bytes([8 * own.itemsize]), octets, own.data, bytes(-len(own) % 8 * own.itemsize)]
        yield {1: (I32, _DATA_PAGE), 5: _integers(len(own), encoding, _RLE, _RLE)}, b"".join([*levels, *stored])


def _integers(*values: int) -> tuple[int, Struct]:
    return STRUCT, {number: (I32, value) for number, value in enumerate(values, 1)}


def _dictionary_encode(ids: Ints) -> tuple[Ints, Ints]:
    """Return the distinct ids, and each id's index among them. A table as long as the vocabulary replaces hashing."""
    least = int(ids.min())
    places = np.subtract(ids, least, dtype=np.intp)
    occurs = np.zeros(int(ids.max()) - least + 1, bool)
    occurs[places] = True
    distinct = np.flatnonzero(occurs)
    index_of = np.empty(len(occurs), "<u2" if len(distinct) <= 1 << 16 else "<u4")
    index_of[distinct] = np.arange(len(distinct))
    return distinct + least, index_of.take(places)
