"""Finding and setting up a user's function or class, named by its dotted path."""

import functools
import hashlib
import importlib
import inspect
import os
import pkgutil
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any, cast

from beam_tok.errors import ConfigError, RunError
from beam_tok.storage.secrets import reveal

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
