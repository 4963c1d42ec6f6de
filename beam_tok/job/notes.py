"""The tables that the passes store for each block."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import Literal

import pyarrow as pa

from beam_tok.blocks import BlockKey, Unit, from_ipc, to_ipc
from beam_tok.corpus.step import Kind
from beam_tok.plan.model import Plan
from beam_tok.plan.workspace import Workspace

AnyKind = Kind | Literal["survey"]


@dataclass(frozen=True)
class BlockNotes:
    plan: Plan
    workspace: Workspace

    def folder_of(self, kind: AnyKind) -> str:
        """Verdicts stay for mending, and sketches if more files may be appended. The rest goes when the run is done."""
        sketches = "scratch/sketches" if self.plan.config.surveys else "sketches"
        return self.workspace.path({"verdict": "copies", "sketch": sketches}.get(kind, f"scratch/{kind}"))

    def _path(self, kind: AnyKind, key: BlockKey) -> str:
        return f"{self.folder_of(kind)}/{key.name}.arrow"

    def write_at(self, kind: AnyKind, key: BlockKey, table: pa.Table, *, last: bool = False) -> None:
        content = to_ipc(table.replace_schema_metadata({"last": str(last)}))
        self.workspace.write_checked(self._path(kind, key), content)

    def _stored(self, kind: AnyKind, key: BlockKey) -> tuple[pa.Table, bool] | None:
        if (content := self.workspace.read_checked(self._path(kind, key))) is None:
            return None
        table = from_ipc(content)
        return table.replace_schema_metadata(), table.schema.metadata[b"last"] == b"True"

    def read_at(self, kind: AnyKind, key: BlockKey) -> pa.Table:
        """A missing verdict is an error, and never means that there is nothing to drop."""
        if (stored := self._stored(kind, key)) is None:
            raise self.workspace.lost(self._path(kind, key))
        return stored[0]

    def of_unit(self, kind: AnyKind, unit: Unit) -> Iterator[tuple[BlockKey, pa.Table, bool]]:
        """Those of the unit's first blocks that are stored, each with whether it is the last."""
        for key in (BlockKey(unit.source, unit.number, part) for part in count()):
            if (stored := self._stored(kind, key)) is None:
                return
            yield key, *stored
            if stored[1]:
                return

    def write(self, kind: Kind, block: int, table: pa.Table) -> None:
        self.write_at(kind, self.plan.key_in_turn(block), table)

    def read(self, kind: Kind, block: int) -> pa.Table:
        return self.read_at(kind, self.plan.key_in_turn(block))

    def source_of(self, block: int) -> str:
        return self.plan.key_in_turn(block).source
