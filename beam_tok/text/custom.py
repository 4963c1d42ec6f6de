"""A user's own filter, named by its dotted path."""

import functools
import hashlib
import importlib
import inspect
import os
import pkgutil
import re
import sys
import threading
from typing import Any

import numpy as np

from beam_tok.config import CustomFilter
from beam_tok.errors import ConfigError, RunError
from beam_tok.storage.secrets import reveal

_REASON = re.compile(r"\w[\w .:/-]{0,79}")


def find_filter(spec: CustomFilter) -> Any:
    """Import the function or class, and check that it takes the given arguments."""
    if os.getcwd() not in sys.path:  # as with `python script.py`, modules in the working folder can be named
        sys.path.append(os.getcwd())
    importlib.invalidate_caches()
    try:
        target = pkgutil.resolve_name(spec.path)
    except Exception as error:
        raise ConfigError(
            f'Can\'t import the filter "{spec.path}" ({type(error).__name__}: {error}). '
            "Give module.name, of a module that is in the working folder or installed on every worker."
        ) from error
    try:
        inspect.signature(target).bind(*(() if inspect.isclass(target) else ({},)), **spec.args)
    except (TypeError, ValueError) as error:
        raise ConfigError(
            f'The filter "{spec.path}" doesn\'t fit its args: {error}. '
            "A function takes a document and then args; a class takes args, and is then called with each document."
        ) from None
    return target


def code_digest(spec: CustomFilter) -> str:
    """Changes when the filter's module does, so that a run never goes on with another filter."""
    module = inspect.getmodule(find_filter(spec))
    try:
        return hashlib.sha256(inspect.getsource(module).encode()).hexdigest()[:16] if module else ""
    except (OSError, TypeError):
        return ""


class UserFilter:
    """Built once in each worker process, and called by one thread at a time."""

    def __init__(self, spec: CustomFilter) -> None:
        target, args = find_filter(spec), reveal(spec.args)
        self._path = spec.path
        self._lock = threading.Lock()
        try:
            self._judge: Any = target(**args) if inspect.isclass(target) else functools.partial(target, **args)
        except Exception as error:
            raise RunError(f'The filter "{spec.path}" failed to set up: {type(error).__name__}: {error}') from error

    def reasons(self, documents: list[dict[str, Any]]) -> list[str]:
        """For each document, why it is dropped; empty if it stays."""
        with self._lock:
            return [self._reason(document) for document in documents]

    def _reason(self, document: dict[str, Any]) -> str:
        about = f'The filter "{self._path}", on document "{document["id"]}" of source "{document["source"]}",'
        try:
            verdict = self._judge(document)
        except Exception as error:
            raise RunError(f"{about} raised {type(error).__name__}: {error}. Mend the filter.") from error
        if verdict is None or isinstance(verdict, bool | np.bool_):
            return "" if verdict is None or verdict else re.split(r"[.:]", self._path)[-1]
        if isinstance(verdict, str) and _REASON.fullmatch(verdict):
            return verdict
        raise RunError(
            f"{about} returned {verdict!r:.80}. Return True or None to keep a document, "
            'and False or a short reason such as "too_many_links" to drop it.'
        )
