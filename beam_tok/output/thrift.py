"""Reading and writing Thrift's compact protocol, as far as Parquet's footers and page headers use it."""

import io
from typing import Any

TRUE, FALSE, I32, I64, BINARY, LIST, STRUCT = 1, 2, 5, 6, 8, 9, 12
_BYTE, _I16 = 3, 4
_LONG_LIST = 15  # as a list's length, it says that the real length follows

# A struct maps each field's number to its type and its value. A list is its items' type and the items. A boolean has no
# value, since its type says it.
Struct = dict[int, tuple[int, Any]]


def varint(number: int) -> bytes:
    """Encode a number that is not negative, seven bits at a time."""
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + varint(number >> 7)


def encode(value: Any, kind: int = STRUCT) -> bytes:
    if kind in (_I16, I32, I64):
        return varint(value << 1 ^ value >> 63)
    if kind == _BYTE:
        return bytes(value)
    if kind == BINARY:
        return varint(len(value)) + bytes(value)
    if kind == LIST:
        of, items = value
        length = varint(len(items)) if len(items) >= _LONG_LIST else b""
        return b"".join([bytes([min(len(items), _LONG_LIST) << 4 | of]), length, *(encode(each, of) for each in items)])
    pieces, last = [], 0
    for number, (of, field) in sorted(value.items()):
        pieces.append(bytes([number - last << 4 | of]) if number - last < 16 else bytes([of]) + encode(number, _I16))
        pieces.append(b"" if of in (TRUE, FALSE) else encode(field, of))
        last = number
    return b"".join([*pieces, b"\0"])


def decode(stream: io.BytesIO, kind: int = STRUCT) -> Any:
    if kind in (_I16, I32, I64):
        number = _read_varint(stream)
        return number >> 1 ^ -(number & 1)
    if kind == _BYTE:
        return stream.read(1)
    if kind == BINARY:
        return stream.read(_read_varint(stream))
    if kind == LIST:
        length, of = divmod(stream.read(1)[0], 16)
        return of, [decode(stream, of) for _ in range(_read_varint(stream) if length == _LONG_LIST else length)]
    if kind != STRUCT:
        raise ValueError(f"Thrift's type {kind} is not supported.")
    struct, number = {}, 0
    while header := stream.read(1)[0]:
        step, of = divmod(header, 16)
        number = number + step if step else decode(stream, _I16)
        struct[number] = of, None if of in (TRUE, FALSE) else decode(stream, of)
    return struct


def _read_varint(stream: io.BytesIO) -> int:
    byte = stream.read(1)[0]
    return byte if byte < 0x80 else byte & 0x7F | _read_varint(stream) << 7
