"""Beam's Flink runner, with a job server that ends when the launch does, and says why if it can't start."""

import contextlib
import logging
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.portability.flink_runner import FlinkJarJobServer, FlinkRunner
from apache_beam.runners.portability.job_server import StopOnExitJobServer

from beam_tok.errors import RunError
from beam_tok.runners.failures import tidied

_LINES_SHOWN = 20
_GRPC_POLL_SECONDS = 0.3


class TidyFlinkRunner(FlinkRunner):
    """Beam's own stops its job server at an orderly exit only, and can start it from the main thread only."""

    def __init__(self, cleanup: contextlib.ExitStack) -> None:
        super().__init__()
        self._cleanup = cleanup

    def default_job_server(self, options: PipelineOptions) -> Any:
        server = super().default_job_server(options)
        return _JobServer(options, self._cleanup) if isinstance(server, StopOnExitJobServer) else server


class _JobServer(FlinkJarJobServer):
    def __init__(self, options: PipelineOptions, cleanup: contextlib.ExitStack) -> None:
        super().__init__(options)
        self._cleanup = cleanup

    def start(self) -> Any:
        # Beam sends what Java prints to a logger that is named after this class.
        with _listening(logging.getLogger(type(self).__name__)) as lines, _without_grpc_tracebacks():
            try:
                service = super().start()
            except Exception as error:
                time.sleep(_GRPC_POLL_SECONDS)
                said = tidied("\n".join([str(error), *dict.fromkeys(lines)]))
                raise RunError(
                    "Beam's Flink job server did not start. Check Java and --flink_job_server_jar.", *said.splitlines()
                ) from error
        self._cleanup.callback(self.stop)
        return service


class _LastLines(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.lines: deque[str] = deque(maxlen=_LINES_SHOWN)

    def emit(self, record: logging.LogRecord) -> None:
        if not record.getMessage().startswith("\t"):  # a frame of Java's stack
            self.lines.append(record.getMessage())


@contextlib.contextmanager
def _listening(logger: logging.Logger) -> Iterator[deque[str]]:
    handler, level = _LastLines(), logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield handler.lines
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


@contextlib.contextmanager
def _without_grpc_tracebacks() -> Iterator[None]:
    """After each failed start, Beam closes a channel that one of gRPC's threads is still watching."""
    previous = threading.excepthook
    threading.excepthook = lambda failure: None if "Channel closed" in str(failure.exc_value) else previous(failure)
    try:
        yield
    finally:
        threading.excepthook = previous
