"""The function of `MapDocuments`, as a step."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from beam_tok.blocks import document_columns
from beam_tok.curation.step import Judge, Outcome
from beam_tok.errors import RunError


def mapping(function: Callable[[dict[str, Any]], Any], reason: str) -> Judge:
    def judge(table: pa.Table) -> Outcome:
        documents = document_columns(table)
        results = [function(document) for document in documents.to_pylist()]
        changes = [{"text": each} if isinstance(each, str) else {} if each is None else each for each in results]
        if not all(isinstance(change, Mapping) for change in changes):
            raise RunError("The function of MapDocuments must return a dict, a text, or None to drop the document.")
        names = sorted({name for change in changes for name in change} - {"source"})
        if unknown := [name for name in names if name not in documents.column_names]:
            raise RunError(
                f'The function of MapDocuments returned "{unknown[0]}", which is no column. Remove that key.'
            )
        columns = {name: _changed(documents[name], name, changes) for name in names}
        text = columns.pop("text").fill_null("") if "text" in columns else None
        return Outcome({reason: np.array([result is None for result in results], bool)}, text, columns)

    return judge


def _changed(old: pa.ChunkedArray, name: str, changes: list[Mapping[str, Any]]) -> pa.Array:
    return pa.array([change.get(name, value) for change, value in zip(changes, old.to_pylist(), strict=True)], old.type)
