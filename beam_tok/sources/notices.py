"""Warnings about a source's files, which the launch and each pass may all come upon."""

import logging
from collections import defaultdict

from beam_tok.config import SourceConfig

logger = logging.getLogger(__name__)

_MOST = 5  # for a source, in each process
_given: dict[tuple[str | None, ...], set[str]] = defaultdict(set)


def _given_for(source: SourceConfig) -> set[str]:
    return _given[source.name, source.dataset, *source.path]


def warn_anew(source: SourceConfig, messages: list[str]) -> None:
    """At a launch, which may not be this process's first."""
    _given_for(source).clear()
    for message in messages:
        warn_once(source, message)


def warn_once(source: SourceConfig, message: str) -> None:
    given = _given_for(source)
    if message not in given and len(given) < _MOST:
        given.add(message)
        logger.warning(message)
