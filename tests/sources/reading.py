"""Planning and reading a source as a run does, without Beam."""

import io
import json
import tarfile
import zipfile
from collections import Counter
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

from beam_tok.config import Config, load_config
from beam_tok.pipeline.plan.draft import draft_plan


@dataclass
class Read:
    draft: object
    blocks: list

    @property
    def rows(self):
        return [row for block in self.blocks for row in block.table.to_pylist()]

    def column(self, name):
        return [row[name] for row in self.rows]

    @property
    def texts(self):
        return self.column("text")

    @property
    def counts(self):
        return Counter({name: n for (_, name), n in sum((block.counts for block in self.blocks), Counter()).items()})

    @property
    def bad_records(self):
        listings = (content for block in self.blocks for content in block.side_files.values())
        return [json.loads(line) for listing in listings for line in listing.splitlines()]


def plan(path=None, **settings):
    """Each setting goes to the config if it has that key, and else to the one source."""
    top = {key: settings.pop(key) for key in list(settings) if key in Config.model_fields}
    return draft_plan(load_config({"sources": [{"path": path, **settings}], "save_documents": "only", **top}))


def read(path=None, **settings):
    draft = plan(path, **settings)
    readers = {name: draft.plan.reader(name, draft.access) for name in draft.plan.sources}
    return Read(draft, [block for unit in draft.units for block in readers[unit.source].blocks(unit)])


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def _pairs(members):
    pairs = members.items() if isinstance(members, dict) else members
    return [(name, content.encode() if isinstance(content, str) else content) for name, content in pairs]


def tar(members, compression="", format=tarfile.PAX_FORMAT):
    sink = io.BytesIO()
    with tarfile.open(fileobj=sink, mode=f"w:{compression}", format=format) as archive:
        for name, content in _pairs(members):
            header = tarfile.TarInfo(name)
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))
    return sink.getvalue()


def zipped(members, method=zipfile.ZIP_DEFLATED):
    sink = io.BytesIO()
    with zipfile.ZipFile(sink, "w") as archive:
        for name, content in _pairs(members):
            archive.writestr(zipfile.ZipInfo(name), content, method)
    return sink.getvalue()


def jsonl(records):
    rows = ({"text": record} if isinstance(record, str) else record for record in records)
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def parquet(columns, **options):
    sink = io.BytesIO()
    pq.write_table(pa.table(columns), sink, **options)
    return sink.getvalue()


def arrow(columns, new_writer=pa.ipc.new_file):
    sink, table = io.BytesIO(), pa.table(columns)
    with new_writer(sink, table.schema) as writer:
        writer.write_table(table, max_chunksize=2)
    return sink.getvalue()
