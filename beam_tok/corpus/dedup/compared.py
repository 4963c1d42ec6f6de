"""What dedup compares: a document's text, or all that a conversation or a pair holds for the model."""

import json
import re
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
from beam_tok.seeded import Ranks, content_hashes
from beam_tok.tokens.chat.messages import (
    CALL_FIELDS,
    REASONING_FIELDS,
    SYSTEM_ROLES,
    Message,
    function_of,
    is_text_parts,
    parse_arguments,
    with_arguments,
)
from beam_tok.tokens.chat.texts import Pair, Parts, parts_in

# Many data sets keep a call in the answer's text, after a tag such as <tool_call> or <functioncall>.
_CALL_IN_TEXT = re.compile(r"<(?:tool|function)_?calls?>(.*?)(?=</(?:tool|function)_?calls?>|\Z)", re.DOTALL)


class Fingerprints(NamedTuple):
    hashes: NDArray[np.uint64]  # two numbers for each document, equal for exact copies
    signatures: pa.Array | None = None
    keys: Iterable[NDArray[np.uint64]] = ()  # for each band


class _Sections(NamedTuple):
    """A conversation or a pair, divided by how near dedup treats each section."""

    turns: str  # must be close
    setting: str  # the system prompt, tools and variables: turns and setting together must be close too
    calls: bytes  # must be equal


def fingerprints(block: Block, bands: Bands | None, salts: Ranks) -> Fingerprints:
    """Hash a block's documents and, with `bands`, sign them. Documents with different salts never match."""
    records = list(map(_canonical, parts_in(block.array(PARTS)))) if PARTS in block.table.column_names else None
    hashes = content_hashes(block) if records is None else _hashes(records)
    hashes[:, 0] ^= salts
    if bands is None:
        return Fingerprints(hashes)
    if records is None:
        return Fingerprints(hashes, *signatures(block.array("text"), hashes[:, 1], salts, bands))
    sections = list(map(_sections, records))
    salted = zip(sections, salts.tolist(), strict=True)
    salts = np.array(
        [xxhash.xxh3_64_intdigest(each.calls, salt) if each.calls else salt for each, salt in salted], "u8"
    )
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


def _canonical(record: Parts) -> Parts:
    """Return a record in one form, where several give the same tokens: arguments are parsed, and text parts joined."""
    if isinstance(record, Pair):
        return record
    return record._replace(messages=[_canonical_message(message) for message in record.messages])


def _canonical_message(message: Message) -> Message:
    if is_text_parts(message.get("content")):
        message = message | {"content": "".join(part["text"] for part in message["content"])}
    if calls := message.get("tool_calls"):
        message = message | {"tool_calls": [with_arguments(call, _parsed) for call in calls]}
    return message


def _parsed(value: Any) -> Any:
    """Return JSON text and the equal object as the same text."""
    parsed = parse_arguments(value) if isinstance(value, str) else value
    return value if parsed is None else json.dumps(parsed, sort_keys=True, ensure_ascii=False)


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
        calls = [call for field in record.answers for call in _calls_in_text(record.values[field])]
    else:
        setting += [_text(each) for each in (record.tools, record.variables) if each]
        for message in record.messages:
            texts = [_text(message[field]) for field in (*REASONING_FIELDS, "content") if message.get(field)]
            (setting if message["role"] in SYSTEM_ROLES else turns).extend(texts)
        calls = [call for message in record.messages if message["role"] == "assistant" for call in _calls_of(message)]
    return _Sections("\n".join(turns), "\n".join(setting), _json(calls) if calls else b"")


def _calls_of(answer: Message) -> list[Any]:
    """Return the name and arguments of each call. Its id is left out, since that differs between copies."""
    calls = [(each["name"], each.get("arguments")) for each in map(function_of, answer.get("tool_calls", ()))]
    as_text = [answer[field] for field in CALL_FIELDS if field != "tool_calls" and field in answer]
    return [*calls, *as_text, *_calls_in_text(_text(answer.get("content", "")))]


def _calls_in_text(answer: str) -> list[str]:
    return [_parsed(call.strip()) for call in _CALL_IN_TEXT.findall(answer)]
