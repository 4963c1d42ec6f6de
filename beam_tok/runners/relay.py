"""Handing the warnings of worker processes to the launcher, which gives each once."""

import contextlib
import json
import logging
from pathlib import Path

from beam_tok.sources import reader
from beam_tok.storage.secrets import redact_urls

_FILE = "warnings.jsonl"


class _Sender(logging.Handler):
    def __init__(self, folder: str) -> None:
        super().__init__()
        self._path = Path(folder, _FILE)

    def emit(self, record: logging.LogRecord) -> None:
        source = getattr(record, reader.ABOUT, None)
        entry = record.name, record.levelno, redact_urls(record.getMessage()), source
        with contextlib.suppress(OSError), self._path.open("ab", buffering=0) as file:  # the run may be over
            file.write(json.dumps(entry).encode() + b"\n")


def send_warnings_to(folder: str) -> None:
    logger = logging.getLogger("beam_tok")
    logger.handlers, logger.propagate = [_Sender(folder)], False


class Receiver:
    def __init__(self, folder: str) -> None:
        self._path, self._place = Path(folder, _FILE), 0
        self._given: set[str] = set()

    def give_new_warnings(self) -> None:
        with contextlib.suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self._place)
            while (line := file.readline()).endswith(b"\n"):
                self._place += len(line)
                name, level, message, source = json.loads(line)
                if source:
                    reader.warn_once_about(tuple(source), message)
                elif message not in self._given:
                    self._given.add(message)
                    logging.getLogger(name).log(level, message)
