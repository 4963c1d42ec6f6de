"""What a launch returns on any runner, and the warnings that it logs about a finished output."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import beam_tok
from beam_tok.config import Config
from beam_tok.corpus.shares import mix_warnings
from beam_tok.corpus.training import TrainTokenizer
from beam_tok.output.by_language import language_warnings
from beam_tok.output.manifest import Manifest
from beam_tok.pipeline.job import Job
from beam_tok.pipeline.plan.model import Draft
from beam_tok.pipeline.plan.older_releases import finished_by_older_release
from beam_tok.runners.progress import Progress
from beam_tok.tokens.lost_text import loss_warnings
from beam_tok.tokens.packing import cut_warnings

if TYPE_CHECKING:
    from apache_beam.runners.runner import PipelineResult

logger = logging.getLogger(__name__)

Report = Callable[[Progress], None]
Announce = Callable[[str], None]


@dataclass(frozen=True)
class Launched:
    job: Job
    result: "PipelineResult | None"  # Beam's, which holds the counters. None if no pipeline ran here
    manifest: Manifest | None  # None if the job was only submitted
    skipped: dict[str, list[tuple[str, str]]]  # each source's files that were skipped, and why
    notes: Sequence[str] = ()  # what the runner has to say about a job that was not waited for
    job_ids: Sequence[str] = ()  # on Slurm and Dataflow

    @property
    def last_words(self) -> Sequence[str]:
        """The lines that end a command which did not wait for the job."""
        return self.notes or [f"The command does not wait for the job. {self.when_finished}"]

    @property
    def when_finished(self) -> str:
        """Say how to tell that a job which was only submitted is finished."""
        if self.manifest:
            return f"{self.job.output} is finished."
        return (
            f"The run is finished when {self.job.output}/manifest.json {'changes' if self.job.appends else 'appears'}."
        )


def older_output(config: Config) -> Launched | None:
    """Return the result of a launch that has nothing to do, if an older release has finished this very job."""
    if (older := finished_by_older_release(config)) is None:
        return None
    return Launched(Job(older.url, older.run, "", older.access, {}, beam_tok.__version__), None, older.manifest, {})


def conclude(draft: Draft, job: Job, result: "PipelineResult | None", *, is_finished: bool) -> Launched:
    """Return the result of a launch. If its job is finished, read the manifest and log its warnings."""
    manifest = job.read_manifest() if is_finished else None
    if TrainTokenizer.name in job.undecided and manifest and manifest.tokenizer:
        log_warnings(manifest.tokenizer.warnings)
    if manifest:
        log_warnings(loss_warnings(manifest))
        log_warnings(cut_warnings(manifest))
        log_warnings(mix_warnings(manifest))
        log_warnings(language_warnings(manifest.languages))
    held_out = draft.plan.config.validation.fraction
    if manifest and manifest.tokenizer and held_out and "validation" not in manifest.splits:
        logger.warning(f"No document fell into the validation split. Raise validation.fraction above {held_out:g}.")
    return Launched(job, result, manifest, {name: found.skipped for name, found in draft.found.items()})


def log_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        logger.warning(warning)
