"""What Flink and Spark share: a job server in Java, to which a launch submits, and which stops when the launch ends."""

import contextlib
import http.client
import ipaddress
import logging
import shlex
import shutil
import threading
import time
import zipfile
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Container, Iterator
from pathlib import Path
from typing import Any

from apache_beam.options.pipeline_options import JobServerOptions, PipelineOptions, PortableOptions

from beam_tok.errors import ConfigError, RunError
from beam_tok.runners import beam_internals
from beam_tok.runners.failures import tidied

_LOGGER = logging.getLogger(__name__)

BUILD_FILE = Path(__file__).with_name("job_server.xml")
BUILT_JAR = "beam-job-server/job-server.jar"
_LINES_SHOWN = 20
_GRPC_POLL_SECONDS = 0.3

Defaults = dict[str, str | int | bool]


class Engine(ABC):
    """A cluster engine, as far as its job server and the checks of paths and secrets depend on it."""

    name: str  # as in the names of Beam's classes

    @abstractmethod
    def master_host(self, options: PipelineOptions) -> str | None:
        """Return the host of the cluster's master, or None if the engine is to run inside the job server."""

    @abstractmethod
    def uploads_jar(self, options: PipelineOptions) -> bool:
        """Say whether Beam sends the job server's jar to the cluster, and starts no Java here."""

    @abstractmethod
    def how_to_build(self, options: PipelineOptions) -> str:
        """Return the command that builds a job server for this engine."""

    def warning_for(self, line: str) -> str | None:
        """Return what the user should know about a line that the job server has printed, if anything."""
        return None

    @property
    def jar_option(self) -> str:
        return f"{self.name.lower()}_job_server_jar"


def as_flags(defaults: Defaults, given: Container[str]) -> list[str]:
    """Return Beam's flags for the defaults that the user has not given."""
    wanted = {name: value for name, value in defaults.items() if name not in given}
    return [f"--{name}" if value is True else f"--{name}={value}" for name, value in wanted.items()]


def build_command(version_property: str) -> str:
    return shlex.join(["mvn", "--quiet", "--file", str(BUILD_FILE), version_property, "package"])


def check_job_server(engine: Engine, options: PipelineOptions) -> None:
    """Raise an error if the jar that the options name, or Java, is missing."""
    jar = options.get_all_options(retain_unknown_options=True)[engine.jar_option]
    if jar and "://" not in jar and not zipfile.is_zipfile(jar):
        problem = "that is no jar" if Path(jar).exists() else "there is no such file"
        raise ConfigError(
            f"--{engine.jar_option} is {jar}, but {problem}. "
            "Give the jar's path or URL, or leave the flag out and Beam downloads it."
        )
    if engine.uploads_jar(options) or options.view_as(PortableOptions).job_endpoint:
        return
    java = options.view_as(JobServerOptions).job_server_java_launcher
    if shutil.which(java) is None:
        raise ConfigError(
            f'Beam\'s {engine.name} job server needs Java, but "{java}" was not found. '
            "Install Java 17 and put it on PATH, or name it with --job_server_java_launcher."
        )


def workers_share_our_disk(engine: Engine, options: PipelineOptions) -> bool:
    """Say whether the Python workers run on this machine and outside Beam's containers, as far as options tell."""
    if options.view_as(PortableOptions).environment_type in ("EXTERNAL", "PROCESS"):
        host = engine.master_host(options)
        return is_loopback(host) if host else not runs_elsewhere(options)
    return workers_are_our_threads(engine, options)


def workers_are_our_threads(engine: Engine, options: PipelineOptions) -> bool:
    if environment := options.view_as(PortableOptions).environment_type:
        return bool(environment == "LOOPBACK")
    return engine.master_host(options) is None and not runs_elsewhere(options)


def runs_elsewhere(options: PipelineOptions) -> bool:
    """Say whether the job goes to someone else's job server or into a jar, so that its cluster is unknown."""
    portable = options.view_as(PortableOptions)
    return bool(portable.job_endpoint or portable.output_executable_path)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def tidy_runner(engine: Engine, options: PipelineOptions, cleanup: contextlib.ExitStack) -> Any:
    """Return a runner whose job server stops with `cleanup`, and whose failure to start is a clear error."""
    if not options.view_as(PortableOptions).job_endpoint:
        _fetch_jar(engine, options)

    def start(server: Any, logger: logging.Logger) -> Any:
        lines = cleanup.enter_context(_capturing_log(logger, engine.warning_for))
        with _without_grpc_tracebacks():
            try:
                service = server.start()
            except Exception as error:
                time.sleep(_GRPC_POLL_SECONDS)
                said = tidied("\n".join([str(error), *dict.fromkeys(lines)]))
                raise RunError(
                    f"Beam's {engine.name} job server did not start. Check Java and --{engine.jar_option}.",
                    *said.splitlines(),
                ) from error
        cleanup.callback(server.stop)
        return service

    return beam_internals.runner_with_job_server(engine.name, start)


def _fetch_jar(engine: Engine, options: PipelineOptions) -> None:
    try:
        beam_internals.fetch_jar(engine.name, options)
    except (RuntimeError, OSError, http.client.HTTPException) as error:
        # Beam's own message also describes its mirror and its cache. The first failure says what was asked for.
        cause = tidied(str(error)).partition(". Also ")[0].partition(". If no ")[0]
        raise ConfigError(
            f"Beam's {engine.name} job server could not be downloaded. {cause}.",
            f"Build one with Maven, and then add --{engine.jar_option}={BUILT_JAR} to your command:",
            engine.how_to_build(options),
        ) from error


class _LastLines(logging.Handler):
    """Keeps the job server's last lines, and passes each distinct warning on to the user once."""

    def __init__(self, warning_for: Callable[[str], str | None]) -> None:
        super().__init__()
        self.lines: deque[str] = deque(maxlen=_LINES_SHOWN)
        self._warning_for = warning_for
        self._warned: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        line = record.getMessage()
        if not line.startswith("\t"):  # a frame of Java's stack
            self.lines.append(line)
        if (warning := self._warning_for(line)) and warning not in self._warned:
            self._warned.add(warning)
            _LOGGER.warning(warning)


@contextlib.contextmanager
def _capturing_log(logger: logging.Logger, warning_for: Callable[[str], str | None]) -> Iterator[deque[str]]:
    handler, level = _LastLines(warning_for), logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield handler.lines
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


@contextlib.contextmanager
def _without_grpc_tracebacks() -> Iterator[None]:
    previous = threading.excepthook

    def hook(failure: threading.ExceptHookArgs) -> None:
        if not beam_internals.is_closed_channel(failure.exc_value):
            previous(failure)

    threading.excepthook = hook
    try:
        yield
    finally:
        threading.excepthook = previous
