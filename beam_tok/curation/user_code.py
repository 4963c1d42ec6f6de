"""Running a user's own function as a step.

`_UserFunction` calls the function and turns its changes into an `Outcome`. A step under `curate`, a filter under
`filter.custom` and the function of `MapDocuments` differ only in what their results mean, so each has a small adapter.
"""

import functools
import hashlib
import importlib
import inspect
import os
import pkgutil
import re
import sys
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pydantic import Field, JsonValue

from beam_tok.arrays import Mask, document_columns, to_mask
from beam_tok.block import COLUMN_TYPES
from beam_tok.config import CustomFilter
from beam_tok.config.loading import expand_path
from beam_tok.curation.columns import masks_by_reason
from beam_tok.curation.dependencies import FILE_OF, Watch, imported_code, named_files, strings_in, with_strings
from beam_tok.curation.step import Judge, Launch, Outcome, Step, field_column
from beam_tok.errors import BeamTokError, ConfigError, RunError, listed
from beam_tok.storage.secrets import reveal
from beam_tok.storage.urls import base_name

REASON = re.compile(r"\w[\w .:/-]{0,79}")


def find_target(kind: str, path: str, arguments: Mapping[str, Any]) -> Any:
    """Import the function or class, and check that it takes the arguments. `kind` is what messages call it."""
    if os.getcwd() not in sys.path:  # as with `python script.py`, modules in the working folder can be named
        sys.path.append(os.getcwd())
    importlib.invalidate_caches()
    try:
        target = pkgutil.resolve_name(path)
    except Exception as error:
        raise ConfigError(
            f'Can\'t import the {kind} "{path}" ({type(error).__name__}: {error}). '
            "Give module.name, of a module that is in the working folder or installed on every worker."
        ) from error
    try:
        inspect.signature(target).bind(*(() if inspect.isclass(target) else ({},)), **arguments)
    except (TypeError, ValueError) as error:
        raise ConfigError(
            f'The {kind} "{path}" doesn\'t fit its args: {error}. '
            "A function takes a document and then args; a class takes args, and is then called with each document."
        ) from None
    return target


def code_digest(target: Any) -> str:
    """Return a digest of the source of the module that defines a function or class, or "" if there is none."""
    module = inspect.getmodule(target)
    try:
        return hashlib.sha256(inspect.getsource(module).encode()).hexdigest()[:16] if module else ""
    except (OSError, TypeError):
        return ""


def short_name(path: str) -> str:
    return re.split(r"[.:]", path)[-1]


Document = dict[str, Any]


class _Verdict(NamedTuple):
    """What a user's function decided about one document."""

    reason: str | None  # why the document is dropped, or None if it stays
    changes: Mapping[str, Any] = {}  # the new values, by column


# Interprets a function's result. It also gets the document as it was, and the copy that the function may have changed.
_Adapter = Callable[[Any, Document, Document], _Verdict]


class _BadResult(Exception):
    """Raised by an adapter for a result that it can't interpret. The argument says what to return instead."""


class _UserFunction:
    """Calls a user's function, one thread at a time, and checks the changes that it makes."""

    def __init__(self, who: str, function: Callable[[Any], Any]) -> None:
        self.who = who  # starts each error message, as in: The step "my_steps.clean"
        self._function, self._lock = function, threading.Lock()

    def call(self, given: Any, about: str) -> Any:
        try:
            with self._lock:
                return self._function(given)
        except Exception as error:
            raise RunError(
                f"{self.who}, on {about}, raised {type(error).__name__}: {error}. Correct its code."
            ) from error

    def call_on_each(self, documents: pa.Table, adapter: _Adapter) -> tuple[dict[str, Mask], dict[str, Any]]:
        """Call the function with each document. Return the drops by reason, and the values of each changed column."""
        originals, verdicts = documents.to_pylist(), []
        for original in originals:
            about, copy = f'document "{original["id"]}" of source "{original["source"]}"', dict(original)
            result = self.call(copy, about)
            try:
                verdicts.append(adapter(result, original, copy))
            except _BadResult as advice:
                raise RunError(f"{self.who}, on {about}, returned {result!r:.80}. {advice}") from None
        pairs = list(zip(originals, verdicts, strict=True))
        names = sorted({name for verdict in verdicts for name in verdict.changes}, key=str)
        changes = {name: [verdict.changes.get(name, old.get(name)) for old, verdict in pairs] for name in names}
        return masks_by_reason([verdict.reason for verdict in verdicts]), changes

    def outcome(
        self,
        documents: pa.Table,
        drops: Mapping[str, Mask],
        changes: Mapping[str, Any],
        *,
        read_only: Collection[str] = (),
        can_declare: bool = False,
    ) -> Outcome:
        """Convert the changed values to their columns' types. `can_declare` says whether the function has `adds`."""
        columns = {}
        for name, values in changes.items():
            if name not in documents.column_names:
                declare = f'Declare it with its type, as in: adds = {{"{name}": "float"}}'
                fix = declare if can_declare else "Remove that key."
                raise RunError(f'{self.who} returned "{name}", which is no column. {fix}')
            column = self._column(name, values, documents[name])
            if name not in read_only:
                columns[name] = column
            elif not column.equals(documents[name].chunk(0)):
                raise RunError(f'{self.who} changed "{name}". It may change only text and columns.')
        return Outcome(drops, columns.pop("text").fill_null("") if "text" in columns else None, columns)

    def _column(self, name: str, values: Any, old: pa.ChunkedArray) -> pa.Array:
        try:
            if isinstance(values, pa.ChunkedArray):
                column = values.combine_chunks()
            else:  # Arrow can't infer every nested type from Python values
                column = pa.array(values, old.type if pa.types.is_nested(old.type) else None)
            if name == "text" and not (pa.types.is_null(column.type) or "string" in str(column.type)):
                raise TypeError(f"it holds {column.type}")
            column = column.cast(old.type)
        except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
            raise RunError(f'{self.who} gave "{name}" a value of the wrong type: {error}.') from None
        if len(column) != len(old):
            raise self.wrong_count(name, len(column), len(old))
        return column

    def wrong_count(self, name: str, values: int, documents: int) -> RunError:
        return RunError(
            f'{self.who} gave {values:,} values of "{name}" for {documents:,} documents. '
            'Give one for each, in order, and remove documents only through "drop".'
        )


def _set_up(kind: str, path: str, arguments: Mapping[str, Any]) -> _UserFunction:
    """Return the function with its arguments bound, or an instance of the class."""
    target, given = find_target(kind, path, arguments), reveal(arguments)
    try:
        ready: Any = target(**given) if inspect.isclass(target) else functools.partial(target, **given)
    except Exception as error:
        raise RunError(f'The {kind} "{path}" failed to set up: {type(error).__name__}: {error}') from error
    return _UserFunction(f'The {kind} "{path}"', ready)


_CONTRACT = 'Return None to keep a document, or a dict of what changes: "drop" with a reason, "text", or a column.'


class UserStep(Step):
    """A user's function or class that `curate` names by its dotted path. It may drop, rewrite and add columns."""

    name = "user's step"
    runs_user_code = True
    rewrites = True
    fits_parts = True
    holds_gil = True

    path: str
    arguments: dict[str, JsonValue]

    @property
    def title(self) -> str:
        return self.path

    @cached_property
    def target(self) -> Any:
        target = find_target("step", self.path, self.arguments)
        is_pythons = (getattr(target, "__module__", None) or "").partition(".")[0] in sys.stdlib_module_names
        if is_pythons or (inspect.isclass(target) and not any("__call__" in vars(base) for base in target.__mro__)):
            raise ConfigError(f'"{self.path}" is no step. Give a function of yours, or a class that has __call__.')
        return target

    @property
    def reads(self) -> dict[str, str]:
        return self._declared("reads")

    @property
    def adds(self) -> dict[str, str]:
        return self._declared("adds")

    def _declared(self, attribute: str) -> dict[str, str]:
        given = getattr(self.target, attribute, {})
        names: dict[object, str] = {str: "string", int: "int", float: "float", bool: "bool"}
        names |= {name: name for name in COLUMN_TYPES}
        if not isinstance(given, Mapping) or any(kind not in list(names) for kind in given.values()):
            raise ConfigError(
                f'{attribute} of the step "{self.path}" must map names to types, as in {{"score": "float"}}. '
                f"The types are {listed(COLUMN_TYPES)}."
            )
        return {str(name): names[kind] for name, kind in given.items()}

    @property
    def _watched(self) -> dict[str, JsonValue]:
        return {key: own for key, own in self.arguments.items() if key not in getattr(self.target, "unwatched", ())}

    def depends_on(self, watch: Watch) -> dict[str, str]:
        files = {f"{FILE_OF}{self.path}'s {key}": own for key, own in named_files(self._watched, watch).items()}
        return files | self.code

    @property
    def code(self) -> dict[str, str]:
        module = inspect.getmodule(self.target)
        return {f"the code of the step {self.path}": code_digest(self.target)} | (
            imported_code(module) if module else {}
        )

    def pack_files(self, launch: Launch) -> dict[str, bytes]:
        """Pack the files named by the arguments that the step lists in `files`.

        Other arguments are never packed: a word may name a file by chance, and a file may hold a secret.
        """
        declared = getattr(self.target, "files", ())
        keys = [declared] if isinstance(declared, str) else declared
        named = strings_in({key: own for key, own in self.arguments.items() if key in keys})
        # Loading the config expanded the variables in every argument with a slash.
        paths = {key: reveal(path if "/" in path else expand_path(path, f"{self.path}'s {key}")) for key, path in named}
        # Each copy keeps its file's name, because some libraries detect the format from it.
        return {f"{key}/{base_name(path)}": launch.read(path, unpack=False) for key, path in paths.items()}

    def load(self, files: Mapping[str, str]) -> Judge:
        copies = {name.rpartition("/")[0]: path for name, path in files.items()}
        function = _set_up("step", self.path, with_strings(self.arguments, copies))
        call = self._on_table if getattr(self.target, "batched", False) else self._on_each
        reads = self.reads

        def judge(table: pa.Table) -> Outcome:
            documents = document_columns(table)
            fields = [name for name in reads if name not in documents.column_names]
            for name in fields:
                documents = documents.append_column(name, table[field_column(name, reads[name])])
            drops, changes = call(function, documents)
            return function.outcome(documents, drops, changes, read_only={"id", "source", *fields}, can_declare=True)

        return judge

    def _on_each(self, function: _UserFunction, documents: pa.Table) -> tuple[dict[str, Mask], dict[str, Any]]:
        styles = set()

        def adapter(result: Any, original: Document, copy: Document) -> _Verdict:
            if isinstance(result, bool | np.bool_):
                result = {"drop": not result}
            if not isinstance(result, Mapping | None):
                raise _BadResult(_CONTRACT)
            styles.add("none" if result is None else "whole" if "source" in result else "")
            if {"none", "whole"} <= styles:
                raise RunError(
                    f"{function.who} returns some documents whole and None for others. Unlike in MapDocuments, "
                    "None keeps a document here: return False to drop it, or True to keep it."
                )
            copy |= result or {}
            reason = self._reason(copy.pop("drop", None))
            changes = {name: new for name, new in copy.items() if name not in original or new is not original[name]}
            return _Verdict(reason, changes)

        return function.call_on_each(documents, adapter)

    def _on_table(self, function: _UserFunction, documents: pa.Table) -> tuple[dict[str, Mask], dict[str, Any]]:
        about = f'a block of source "{documents["source"][0]}"'
        result = function.call(documents, about)
        if isinstance(result, pa.Table):
            result = dict(zip(result.column_names, result.columns, strict=True))
        if not isinstance(result, Mapping | None):
            raise RunError(f"{function.who}, on {about}, returned a {type(result).__name__}. {_CONTRACT}")
        changes = dict(result or {})
        return self._drops(function, changes.pop("drop", {}), len(documents)), changes

    def _drops(self, function: _UserFunction, given: Any, documents: int) -> dict[str, Mask]:
        """Interpret a batched step's "drop": masks by reason, or else a reason or a truth value for each document."""
        if isinstance(given, Mapping):
            try:
                return {str(self._reason(reason)): to_mask(mask, documents) for reason, mask in given.items()}
            except BeamTokError as error:
                raise RunError(f'{function.who} returned a wrong "drop". {error}') from None
        values = given.to_pylist() if hasattr(given, "to_pylist") else given
        if isinstance(values, str) or not hasattr(values, "__len__") or len(values) != documents:
            count = len(values) if isinstance(values, Sequence | np.ndarray) else 1
            raise function.wrong_count("drop", count, documents)
        return masks_by_reason([self._reason(value) for value in values])

    def _reason(self, given: Any) -> str | None:
        name = short_name(self.path)
        if given is None or isinstance(given, bool | np.bool_):
            return name if given else None
        if isinstance(given, str) and REASON.fullmatch(given):
            return f"{name}_{given}"
        raise RunError(
            f'The step "{self.path}" gave {given!r:.80} as a reason. Give a short one, such as "too_many_links".'
        )


class Custom(Step):
    """A user's function or class under `filter.custom`. It can only drop documents."""

    name = "filter.custom"
    runs_user_code = True
    may_repeat = True
    holds_gil = True

    filter: CustomFilter
    index: int = Field(exclude=True)  # its place in the list; excluded so that sources share one loaded filter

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
        function = _set_up("filter", self.filter.path, self.filter.args)
        return lambda table: Outcome(function.call_on_each(document_columns(table), self._adapter)[0])

    def _adapter(self, result: Any, original: Document, copy: Document) -> _Verdict:
        if result is None or isinstance(result, bool | np.bool_):
            return _Verdict(None if result is None or result else short_name(self.title))
        if isinstance(result, str) and REASON.fullmatch(result):
            return _Verdict(result)
        raise _BadResult(
            'Return True or None to keep a document, and False or a short reason such as "too_many_links" to drop it.'
        )


def mapping(given: Callable[[Document], Any], reason: str) -> Judge:
    """Return the judge of `MapDocuments`. A document for which the function returns None is dropped under `reason`."""
    function = _UserFunction("The function of MapDocuments", given)

    def adapter(result: Any, original: Document, copy: Document) -> _Verdict:
        if result is None:
            return _Verdict(reason)
        if isinstance(result, str):
            return _Verdict(None, {"text": result})
        if isinstance(result, Mapping):
            return _Verdict(None, {name: value for name, value in result.items() if name != "source"})
        raise _BadResult("It must return a dict, a text, or None to drop the document.")

    def judge(table: pa.Table) -> Outcome:
        documents = document_columns(table)
        return function.outcome(documents, *function.call_on_each(documents, adapter))

    return judge
