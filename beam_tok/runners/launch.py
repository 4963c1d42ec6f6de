"""Launching a job: `run` and `train_tokenizer` take a config to a finished output, on the runner that is chosen."""

import logging
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from beam_tok.config import Config, ConfigSource, load_config
from beam_tok.corpus.training import TrainTokenizer
from beam_tok.output.manifest import Manifest, TokenizerInfo
from beam_tok.pipeline.plan.draft import draft_plan
from beam_tok.pipeline.prepare import claim_output
from beam_tok.pipeline.sizing import check_workers
from beam_tok.pipeline.warm import load_kernels
from beam_tok.runners.launched import Announce, Launched, Report, conclude, log_warnings, older_output
from beam_tok.runners.local import run_locally
from beam_tok.runners.pool import Processes
from beam_tok.runners.progress import reporting_progress
from beam_tok.storage import absolute
from beam_tok.tokens.training import check_replaceable, save_model

logger = logging.getLogger(__name__)


def run(
    config: ConfigSource = None,
    *,
    workers: int | None = None,
    overwrite: bool = False,
    append: bool = False,
    beam_args: Sequence[str] = (),
    on_progress: Report | None = None,
    wait: bool = True,
    **flags: Any,
) -> Manifest | None:
    """Run a job, or resume one that was stopped, and return its manifest.

    `config` and `flags` (`input`, `output`, `tokenizer`, `seq_len`, `overrides`) are those of `load_config`.
    `beam_args` are Beam's own options. The result is None only where those merely submit or save the job, or
    where a job was submitted to Dataflow or Slurm with `wait=False`.
    """
    checked = load_config(config, **flags)
    return launch(
        checked, beam_args, workers=workers, overwrite=overwrite, append=append, report=on_progress, wait=wait
    ).manifest


def launch(
    config: Config,
    beam_args: Sequence[str] = (),
    *,
    workers: int | None = None,
    overwrite: bool = False,
    append: bool = False,
    report: Report | None = None,
    announce: Announce | None = None,
    wait: bool = True,
    forked: Processes | None = None,
) -> Launched:
    """Plan a job, claim its output and run it. Every check comes before the first write.

    On Dataflow, `announce` is given the address of the job's page. There and on Slurm, a call without `wait` returns
    once the job is submitted.
    `forked` is a pool of processes that the command has started early, for a local run.
    """
    check_workers(workers)
    config.check_output()
    if not _is_local(beam_args):
        from beam_tok.runners.cluster_launch import submit

        return submit(config, beam_args, workers, report, announce, overwrite=overwrite, append=append, wait=wait)
    if not overwrite and (older := older_output(config)):
        return older
    load_kernels(config)  # if they have to be compiled, that begins beside the planning
    draft = draft_plan(config)
    job = claim_output(draft, overwrite=overwrite, append=append)
    with job.noting_failure(runs_here=True), reporting_progress(job, report):
        result = run_locally(job, beam_args, workers, forked)
    return conclude(draft, job, result, is_finished=True)


def _is_local(beam_args: Sequence[str]) -> bool:
    """Check Beam's options, and say whether they choose this machine. Without any, Beam need not be imported yet."""
    if not beam_args:
        return True
    from beam_tok.runners.options import parse_options, runner_kind

    return runner_kind(parse_options(beam_args)) == "local"


def train_tokenizer(
    config: ConfigSource = None,
    *,
    to: str | None = None,
    vocab_size: int | str | None = None,
    workers: int | None = None,
    overwrite: bool = False,
    on_progress: Report | None = None,
    **flags: Any,
) -> TokenizerInfo:
    """Train a SentencePiece model on this machine, as a run would, and save it at `to`.

    `to` defaults to the config's `tokenizer.path`. A model that is already there is kept unless `overwrite`.
    """
    check_workers(workers)
    given = load_config(config, **flags)
    own_path = given.tokenizer.path if (given.tokenizer.path or "").endswith(".model") else None
    path = absolute(str(to or own_path or "tokenizer.model"))
    recipe = given.tokenizer.train.model_dump() if given.tokenizer.train else {}
    recipe |= {} if vocab_size is None else {"vocab_size": vocab_size}
    with tempfile.TemporaryDirectory(prefix="beam-tok-") as folder:
        changes = {"output": folder, "save_documents": False, "tokenizer": {"path": path, "train": recipe}}
        checked = load_config(given, overrides=changes)
        draft = draft_plan(load_config(checked, overrides={"tokenizer.path": None}) if overwrite else checked)
        if overwrite:
            check_replaceable(path, draft.access.storage)
        if draft.plan.tokenizer:
            logger.warning(f"{path} exists, so nothing was trained. To train it again, add --overwrite.")
            return draft.plan.tokenizer
        job = replace(claim_output(draft, overwrite=False, append=False), has_last_pass=False)
        job = replace(job, undecided=job.undecided[: job.undecided.index(TrainTokenizer.name) + 1])
        with reporting_progress(job, on_progress):
            run_locally(job, (), workers)
        info = job.workspace.trained_tokenizer()
        assert info is not None
        if overwrite:
            save_model(job.workspace.folder.read(f"tokenizer/{info.file}"), path, job.access.storage, replaces=True)
    log_warnings(info.warnings)
    return info.model_copy(update={"name": path})
