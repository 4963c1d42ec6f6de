"""What dedup compares: a document's text, or all that a conversation or a pair holds for the model."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

from beam_tok.block import PARTS, Block
from beam_tok.corpus.dedup.minhash import Bands, signatures
from beam_tok.seeded import content_hashes
from beam_tok.tokens.chat.messages import REASONING_FIELDS, Message
from beam_tok.tokens.chat.texts import Pair, Parts, parts_in


class Fingerprints(NamedTuple):
    hashes: NDArray[np.uint64]  # two numbers for each document, equal for exact copies
    signatures: pa.Array | None = None
    keys: Iterable[NDArray[np.uint64]] = ()  # for each band


class _Sections(NamedTuple):
    """A conversation or a pair, divided by how near dedup treats each section."""

    turns: str  # must be close
    setting: str  # the system prompt, tools and variables: turns and setting together must be close too
    calls: bytes  # must be equal


def fingerprints(block: Block, bands: Bands | None, salt: int) -> Fingerprints:
    """Hash a block's documents and, with `bands`, sign them. Documents with different salts never match."""
    records = parts_in(block.array(PARTS)) if PARTS in block.table.column_names else None
    hashes = content_hashes(block) if records is None else _hashes(records)
    hashes[:, 0] ^= np.uint64(salt)
    if bands is None:
        return Fingerprints(hashes)
    if records is None:
        salts = np.full(len(block), salt, np.uint64)
        return Fingerprints(hashes, *signatures(block.array("text"), hashes[:, 1], salts, bands))
    sections = list(map(_sections, records))
    salts = np.array([xxhash.xxh3_64_intdigest(each.calls, salt) if each.calls else salt for each in sections], "u8")
    turns = pa.array([each.turns for each in sections], pa.large_string())
    of_turns, keys = signatures(turns, hashes[:, 1], salts, bands)
    wholes = pa.array([each.setting and f"{each.setting}\n{each.turns}" for each in sections], pa.large_string())
    of_wholes, _ = signatures(wholes, hashes[:, 1], salts, bands)
    both = pc.binary_join_element_wise(of_turns, of_wholes, pa.scalar(b"", pa.large_binary()))
    return Fingerprints(hashes, pc.if_else(pc.equal(wholes, ""), of_turns, both), keys)


def _hashes(records: list[Parts]) -> NDArray[np.uint64]:
    """Hash each record so that the order of keys, and the names of a pair's fields, make no difference."""
    contents = (_json(list(each.values.values() if isinstance(each, Pair) else each)) for each in records)
    return np.frombuffer(b"".join(map(xxhash.xxh3_128_digest, contents)), ">u8").astype(np.uint64).reshape(-1, 2)


def _json(value: Any) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_SORT_KEYS)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else _json(value).decode()


def _sections(record: Parts) -> _Sections:
    turns: list[str] = []
    setting: list[str] = []
    if isinstance(record, Pair):
        for field, value in record.values.items():
            (setting if field.lower().startswith("system") else turns).append(value)
        return _Sections("\n".join(turns), "\n".join(setting), b"")
    setting += [_text(each) for each in record[1:] if each]
    for message in record.messages:
        (setting if message["role"] in ("system", "developer") else turns).extend(_texts(message))
    # A call's id is left out, since it differs between copies.
    functions = [call.get("function", call) for message in record.messages for call in message.get("tool_calls", ())]
    calls = [(function["name"], function.get("arguments")) for function in functions]
    return _Sections("\n".join(turns), "\n".join(setting), _json(calls) if calls else b"")


def _texts(message: Message) -> list[str]:
    return [_text(message[field]) for field in (*REASONING_FIELDS, "content") if message.get(field) is not None]
