"""Reading exports back by the formats' descriptions, with no code of the package."""

import json
import struct
from collections import defaultdict

import numpy as np
import tensorstore


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def record_of(folder):
    return json.loads((folder / "export.json").read_text())


def documents_by_folder(output):
    expected = defaultdict(list)
    for split in output.manifest["splits"]:
        for document in output.documents(split):
            expected[f"{split}/{document.source}"].append(document.ids)
    return expected


def megatron_documents(folder):
    documents = []
    for index in sorted(folder.glob("*.idx")):
        content, ids = index.read_bytes(), index.with_suffix(".bin").read_bytes()
        code, count = struct.unpack_from("<BQ", content, 17)
        lengths, starts = np.frombuffer(content, "<i4", count, 34), np.frombuffer(content, "<i8", count, 34 + 4 * count)
        dtype = np.dtype({1: "u1", 8: "<u2", 4: "<i4"}[code])
        assert len(ids) == lengths.sum() * dtype.itemsize
        documents += [np.frombuffer(ids, dtype, n, start).tolist() for n, start in zip(lengths, starts, strict=True)]
    return documents


def levanter_documents(folder, field="input_ids"):
    ledger, documents = json.loads((folder / "shard_ledger.json").read_text()), []
    for part in ledger["finished_shards"]:
        data, offsets = (
            tensorstore.open({"driver": "zarr3", "kvstore": f"file://{folder / part}/{field}/{name}"}).result()
            for name in ("data", "offsets")
        )
        count = int(offsets[0].read().result())
        ends = offsets[1 : count + 1].read().result()
        assert (count, ends[-1]) == (ledger["shard_rows"][part], ledger["field_counts_by_shard"][part][field])
        documents += [ids.tolist() for ids in np.split(data[: ends[-1]].read().result(), ends[:-1])]
    assert ledger["total_num_rows"] == len(documents)
    return documents


def npy_rows(folder):
    return [row for file in sorted(folder.glob("*.npy")) for row in np.load(file).tolist()]


DOCUMENT_READERS = {"megatron": megatron_documents, "levanter": levanter_documents}
