"""How Beam encodes and measures a block."""

import pickle
from dataclasses import replace

import apache_beam as beam

from beam_tok.blocks import Block, from_ipc, to_ipc
from beam_tok.shards.receipts import Receipt


class BlockCoder(beam.coders.Coder):
    """Beam samples the size of elements even between fused steps, and by default encodes them to learn it.

    The receipt of a finished block travels in its place.
    """

    def encode(self, value: Block | Receipt) -> bytes:
        return pickle.dumps(replace(value, table=to_ipc(value.table)) if isinstance(value, Block) else value)

    def decode(self, encoded: bytes) -> Block | Receipt:
        value: Block | Receipt = pickle.loads(encoded)
        return replace(value, table=from_ipc(value.table)) if isinstance(value, Block) else value

    def estimate_size(self, value: Block | Receipt) -> int:
        return int(value.table.nbytes) if isinstance(value, Block) else len(self.encode(value))

    def to_type_hint(self) -> type:
        return Block
