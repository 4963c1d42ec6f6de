"""Running users' own code as a step: from `curate`, from `filter.custom`, or from `MapDocuments`."""

import functools
import hashlib
import importlib
import inspect
import os
import pkgutil
import re
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, cast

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


def set_up(kind: str, path: str, arguments: Mapping[str, Any]) -> Callable[[Any], Any]:
    target, given = find_target(kind, path, arguments), reveal(arguments)
    try:
        ready = target(**given) if inspect.isclass(target) else functools.partial(target, **given)
    except Exception as error:
        raise RunError(f'The {kind} "{path}" failed to set up: {type(error).__name__}: {error}') from error
    return cast(Callable[[Any], Any], ready)


def code_digest(target: Any) -> str:
    """Changes when the module that defines it does."""
    module = inspect.getmodule(target)
    try:
        return hashlib.sha256(inspect.getsource(module).encode()).hexdigest()[:16] if module else ""
    except (OSError, TypeError):
        return ""


def short_name(path: str) -> str:
    return re.split(r"[.:]", path)[-1]


_CONTRACT = 'Return None to keep a document, or a dict of what changes: "drop" with a reason, "text", or a column.'


class UserStep(Step):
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
        """Only the settings that it lists in `files`: a word may name a file by chance, and a file may be a secret."""
        declared = getattr(self.target, "files", ())
        keys = [declared] if isinstance(declared, str) else declared
        named = strings_in({key: own for key, own in self.arguments.items() if key in keys})
        # Loading the config expanded the variables in every argument with a slash.
        paths = {key: reveal(path if "/" in path else expand_path(path, f"{self.path}'s {key}")) for key, path in named}
        # Each copy keeps its file's name, by which some libraries tell its format.
        return {f"{key}/{base_name(path)}": launch.read(path, unpack=False) for key, path in paths.items()}

    def load(self, files: Mapping[str, str]) -> Judge:
        copies = {name.rpartition("/")[0]: path for name, path in files.items()}
        function, lock = set_up("step", self.path, with_strings(self.arguments, copies)), threading.Lock()
        call = self._on_table if getattr(self.target, "batched", False) else self._on_each
        reads = self.reads

        def judge(table: pa.Table) -> Outcome:
            documents = document_columns(table)
            writable = {field.name: field.type for field in documents.schema if field.name not in ("id", "source")}
            for name in (name for name in reads if name not in documents.column_names):
                documents = documents.append_column(name, table[field_column(name, reads[name])])
            with lock:
                changes = call(function, documents)
            return self._outcome(changes, documents, writable)

        return judge

    def _call(self, function: Callable[[Any], Any], given: Any, about: str) -> Any:
        try:
            return function(given)
        except Exception as error:
            raise RunError(
                f'The step "{self.path}", on {about}, raised {type(error).__name__}: {error}. Mend the step.'
            ) from error

    def _on_each(self, function: Callable[[Any], Any], documents: pa.Table) -> dict[str, Any]:
        """Return the changes as columns, as a batched step does."""
        before, after, drops = documents.to_pylist(), [], []
        styles = set()
        for document in before:
            about, own = f'document "{document["id"]}" of source "{document["source"]}"', dict(document)
            result = self._call(function, own, about)
            if isinstance(result, bool | np.bool_):
                result = {"drop": not result}
            if not isinstance(result, Mapping | None):
                raise RunError(f'The step "{self.path}", on {about}, returned {result!r:.80}. {_CONTRACT}')
            styles.add("none" if result is None else "whole" if "source" in result else "")
            if {"none", "whole"} <= styles:
                raise RunError(
                    f'The step "{self.path}" returns some documents whole and None for others. Unlike in MapDocuments, '
                    "None keeps a document here: return False to drop it, or True to keep it."
                )
            own |= result or {}
            drops.append(own.pop("drop", None))
            after.append(own)
        pairs = list(zip(before, after, strict=True))
        names = {name for old, new in pairs for name in new if name not in old or new[name] is not old[name]}
        return {name: [new.get(name, old.get(name)) for old, new in pairs] for name in names} | {"drop": drops}

    def _on_table(self, function: Callable[[Any], Any], documents: pa.Table) -> dict[str, Any]:
        about = f'a block of source "{documents["source"][0]}"'
        result = self._call(function, documents, about)
        if isinstance(result, pa.Table):
            return dict(zip(result.column_names, result.columns, strict=True))
        if not isinstance(result, Mapping | None):
            raise RunError(f'The step "{self.path}", on {about}, returned a {type(result).__name__}. {_CONTRACT}')
        return dict(result or {})

    def _outcome(self, changes: dict[str, Any], documents: pa.Table, writable: Mapping[str, pa.DataType]) -> Outcome:
        drops = self._drops(changes.pop("drop", {}), len(documents))
        columns = {}
        for name, values in changes.items():
            if name not in documents.column_names:
                raise RunError(
                    f'The step "{self.path}" returned "{name}", which is no column. '
                    f'Declare it with its type, as in: adds = {{"{name}": "float"}}'
                )
            column = self._column(name, values, documents[name])
            if name in writable:
                columns[name] = column
            elif not column.equals(documents[name].chunk(0)):
                raise RunError(f'The step "{self.path}" changed "{name}". It may change only text and columns.')
        return Outcome(drops, columns.pop("text").fill_null("") if "text" in columns else None, columns)

    def _column(self, name: str, values: Any, old: pa.ChunkedArray) -> pa.Array:
        try:
            column = values.combine_chunks() if isinstance(values, pa.ChunkedArray) else pa.array(values)
            if name == "text" and not (pa.types.is_null(column.type) or "string" in str(column.type)):
                raise TypeError(f"it holds {column.type}")
            column = column.cast(old.type)
        except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
            raise RunError(f'The step "{self.path}" gave "{name}" a value of the wrong type: {error}.') from None
        if len(column) != len(old):
            raise self._wrong_count(name, len(column), len(old))
        return column

    def _wrong_count(self, name: str, values: int, documents: int) -> RunError:
        return RunError(
            f'The step "{self.path}" gave {values:,} values of "{name}" for {documents:,} documents. '
            'Give one for each, in order, and remove documents only through "drop".'
        )

    def _drops(self, given: Any, documents: int) -> dict[str, Mask]:
        """`given` maps reasons to masks, or has for each document a reason or a truth value."""
        if isinstance(given, Mapping):
            try:
                return {str(self._reason(reason)): to_mask(mask, documents) for reason, mask in given.items()}
            except BeamTokError as error:
                raise RunError(f'The step "{self.path}" returned a wrong "drop". {error}') from None
        values = given.to_pylist() if hasattr(given, "to_pylist") else given
        if isinstance(values, str) or not hasattr(values, "__len__") or len(values) != documents:
            raise self._wrong_count("drop", len(values) if isinstance(values, Sequence | np.ndarray) else 1, documents)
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
    name = "filter.custom"
    runs_user_code = True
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
