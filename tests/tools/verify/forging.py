"""Changing an output's files, and the manifest's digests with them, so that only the deeper checks can tell."""

import hashlib
import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq

import beam_tok
from tests.support import Output


def copy_of(output, tmp_path):
    return Output(shutil.copytree(output.path, tmp_path / "copy"))


def edit_manifest(output, change):
    manifest = output.manifest
    change(manifest)
    (output.path / "manifest.json").write_text(json.dumps(manifest), encoding="utf-8")


def reseal(output, path):
    content = (output.path / path).read_bytes()

    def update(manifest):
        entry = next(entry for entry in manifest["shards"] + manifest["files"] if entry["path"] == path)
        entry.update(bytes=len(content), digest=hashlib.sha256(content).hexdigest())

    edit_manifest(output, update)


def forge(output, change, path=None):
    """`change` alters the list of a Parquet file's rows in place. Returns the file's path in the output."""
    path = path or output.manifest["shards"][0]["path"]
    table = pq.read_table(output.path / path)
    rows = table.to_pylist()
    change(rows)
    pq.write_table(pa.Table.from_pylist(rows, table.schema), output.path / path, row_group_size=7)
    reseal(output, path)
    return path


def flip_a_byte(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


def problems(output, **options):
    return [f"{each.path}: {each.text}" for each in beam_tok.verify_output(output.path, **options).problems]
