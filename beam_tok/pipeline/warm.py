"""Compiling the steps' kernels into numba's cache ahead of time, so that the workers don't each have to."""

import contextlib
import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, cast

import pyarrow as pa

from beam_tok import languages
from beam_tok.config import Config, SourceConfig
from beam_tok.cores import usable_cores
from beam_tok.corpus.step import CorpusStep
from beam_tok.curation.fasttext_model import SMALLEST_MODEL
from beam_tok.curation.step import Launch, Step, field_column
from beam_tok.errors import BeamTokError
from beam_tok.pipeline.steps import STEPS, list_steps

# A kernel is compiled when it is first called, so these texts have something for each to find.
_TEXT = (
    "Write to ann@example.org or to the server at 93.184.216.34, and we will answer you within a week. Thank you. "
    "This text is long enough for Gopher's rules, which ask that a page should have at least fifty words, because only "
    "documents that pass them ever reach the later steps of a preset."
)
_TEXTS = {"en": _TEXT, "zh": "这段文字没有空格，所以要用词典才能找到它的每一个词。"}


def _documents() -> pa.Table:
    columns = {"id": _TEXTS, "text": _TEXTS.values(), "source": _TEXTS, field_column(languages.COLUMN): _TEXTS}
    return pa.table({name: pa.array(list(values), pa.large_string()) for name, values in columns.items()})


class _TrialLaunch:
    """As much of a `Launch` as the compiled steps use. None of them has a folder or a streamed file."""

    def read(self, path: str, *, unpack: bool = True) -> bytes:
        return SMALLEST_MODEL if path.endswith(".bin") else _TEXT.encode()

    def documents(self, source: SourceConfig) -> Iterator[pa.Table]:
        yield _documents()


def _try_out(step: Step) -> None:
    """Load or compile a step's kernels. A document step is tried on two documents, with its trial settings."""
    if isinstance(step, CorpusStep):
        step.compile_kernels()
        return
    step = step.model_validate(step.trial_settings)
    with tempfile.TemporaryDirectory(prefix="beam-tok-") as folder:
        files: dict[str, str] = {}
        for name, content in step.pack_files(cast(Launch, _TrialLaunch())).items():
            files[name] = str(Path(folder, f"{step.name}-{len(files)}"))
            Path(files[name]).write_bytes(cast(bytes, content))
        step.load(files)(_documents())


_loaded: set[type[Step]] = set()


def load_in_turn(steps: Iterable[Step]) -> None:
    """Load or compile the steps' kernels in this process."""
    for step in steps:
        if type(step) not in _loaded:
            _try_out(step)
            _loaded.add(type(step))


def _load_from_cache(steps: Iterable[Step]) -> bool:
    """Load the steps' kernels without compiling any, and return whether the cache had them all."""
    from beam_tok.curation.kernels.compiled import only_from_cache

    with only_from_cache():
        load_in_turn(steps)
        return True
    return False


@functools.cache
def _compiler_for(names: frozenset[str]) -> subprocess.Popen[bytes] | None:
    """Start a process that compiles these steps, if a second core and a process can be had."""
    if usable_cores() > 1 and sys.executable:
        with contextlib.suppress(OSError):
            command = [sys.executable, "-P", "-c", "import beam_tok.warm as w; w.compile_for_launcher()", *names]
            path = os.pathsep.join(map(str, sys.path))
            # If it fails, the launcher compiles the same steps, and reports the error.
            quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            return subprocess.Popen(command, stdin=subprocess.PIPE, env=os.environ | {"PYTHONPATH": path}, **quiet)
    return None


def _begin(steps: Iterable[Step]) -> tuple[list[Step], list[Step], subprocess.Popen[bytes] | None]:
    """Return the compiled steps that split words, the other ones, and the process that compiles the former, if any.

    The steps that split words share most of their code, and take about as long to compile as all other steps together.
    So they get a process of their own, and a third process would gain little.
    """
    compiled = [step for step in steps if "numba" in step.libraries]
    words = [step for step in compiled if "icu4py" in step.libraries and step.name in STEPS]
    others = [step for step in compiled if step not in words]
    is_needed = words and not _load_from_cache(words)
    return words, others, _compiler_for(frozenset(step.name for step in words)) if is_needed else None


def warm(steps: Iterable[Step]) -> None:
    """Load the kernels that these steps use, and first compile those that the cache lacks."""
    words, others, compiler = _begin(steps)
    load_in_turn(others)
    if compiler:
        from beam_tok.curation.kernels.compiled import announce_compiling

        announce_compiling()
        compiler.wait()
        cast(IO[bytes], compiler.stdin).close()
    load_in_turn(words)


def load_kernels(config: Config) -> None:
    """Load the cached kernels of a config's steps, so that processes which are forked next don't each have to.

    This comes before the plan, which is left to report what is wrong. So it waits for no compiling, but it starts the
    process that `warm` will wait for.
    """
    with contextlib.suppress(BeamTokError):
        _, others, _ = _begin(each.step for each in list_steps(config))
        if others:
            _load_from_cache(others)
