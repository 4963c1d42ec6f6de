"""A filter of the user's own, from `filter.custom`."""

import inspect
import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from pydantic import Field

from beam_tok.blocks import document_columns
from beam_tok.config import CustomFilter
from beam_tok.curation.columns import masks_by_reason
from beam_tok.curation.dependencies import FILE_OF, Watch, imported_code, named_files
from beam_tok.curation.step import Judge, Outcome, Step
from beam_tok.curation.users_code import REASON, find_target, set_up, short_name
from beam_tok.errors import RunError


class Custom(Step):
    name = "filter.custom"
    may_repeat = True
    holds_gil = True

    filter: CustomFilter
    index: int = Field(exclude=True)  # in the list; sources that share a filter share its set-up too

    @property
    def title(self) -> str:
        return self.filter.path

    @property
    def target(self) -> Any:
        return find_target("filter", self.filter.path, self.filter.args)

    def depends_on(self, watch: Watch) -> dict[str, str]:
        watched = {key: value for key, value in self.filter.args.items() if key not in self.filter.unwatched}
        files = named_files(watched, watch)
        facts = {f"{FILE_OF}filter.custom.{self.index}.args.{argument}": own for argument, own in files.items()}
        module = inspect.getmodule(self.target)
        return facts | (imported_code(module) if module else {})

    def load(self, files: Mapping[str, str]) -> Judge:
        function, lock = set_up("filter", self.filter.path, self.filter.args), threading.Lock()

        def judge(documents: pa.Table) -> Outcome:
            with lock:
                reasons = [self._reason(function, document) for document in document_columns(documents).to_pylist()]
            return Outcome(masks_by_reason(reasons))

        return judge

    def _reason(self, function: Callable[[Any], Any], document: dict[str, Any]) -> str | None:
        about = f'The filter "{self.title}", on document "{document["id"]}" of source "{document["source"]}",'
        try:
            verdict = function(document)
        except Exception as error:
            raise RunError(f"{about} raised {type(error).__name__}: {error}. Mend the filter.") from error
        if verdict is None or isinstance(verdict, bool | np.bool_):
            return None if verdict is None or verdict else short_name(self.title)
        if isinstance(verdict, str) and REASON.fullmatch(verdict):
            return verdict
        raise RunError(
            f"{about} returned {verdict!r:.80}. Return True or None to keep a document, "
            'and False or a short reason such as "too_many_links" to drop it.'
        )
