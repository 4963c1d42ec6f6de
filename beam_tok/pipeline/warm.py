"""Compiling the steps' kernels into numba's cache ahead of time, so that the workers don't each have to."""

import contextlib
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import cast

import pyarrow as pa

from beam_tok import languages
from beam_tok.config import Config, SourceConfig
from beam_tok.corpus.step import CorpusStep
from beam_tok.curation.fasttext_model import SMALLEST_MODEL
from beam_tok.curation.step import Launch, Step, field_column
from beam_tok.errors import BeamTokError
from beam_tok.pipeline.steps import list_steps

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


def _try_out(step: Step, folder: Path) -> None:
    files: dict[str, str] = {}
    for name, content in step.pack_files(cast(Launch, _TrialLaunch())).items():
        files[name] = str(folder / f"{step.name}-{len(files)}")
        Path(files[name]).write_bytes(cast(bytes, content))
    step.load(files)(_documents())


def warm(steps: Iterable[Step]) -> None:
    """Compile the kernels that these steps use. A document step is tried on two documents, with its trial settings."""
    with tempfile.TemporaryDirectory(prefix="beam-tok-") as folder:
        for kind, step in {type(step): step for step in steps if "numba" in step.libraries}.items():
            if isinstance(step, CorpusStep):
                step.compile_kernels()
            else:
                _try_out(kind.model_validate(kind.trial_settings), Path(folder))


def load_kernels(config: Config) -> None:
    """Load the compiled kernels of a config's steps, so that processes which are forked next don't each have to.

    This comes before the plan, which is left to report what is wrong. So it compiles nothing, which may take a minute.
    """
    with contextlib.suppress(BeamTokError):
        steps = [each.step for each in list_steps(config)]
        if any("numba" in step.libraries for step in steps):
            from beam_tok.curation.kernels.compiled import only_from_cache

            with only_from_cache():
                warm(steps)
