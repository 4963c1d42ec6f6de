"""Claiming the output and storing the plan there."""

from importlib.metadata import version
from typing import Any

import beam_tok
from beam_tok.config import ConfigSource, load_config
from beam_tok.errors import ConfigError, RunError
from beam_tok.plan.continuing import Course, choose_course, stale_files
from beam_tok.plan.drafting import draft_plan
from beam_tok.plan.model import Draft
from beam_tok.plan.workspace import OWNER, Workspace
from beam_tok.shards.folder import MANIFEST, PLAN, TOKENIZER, WORK, Folder
from beam_tok.steps.job import Job
from beam_tok.steps.training import save_model
from beam_tok.tokenization.conversion import transformers_files
from beam_tok.tokenization.files import MODEL_FILE, SETTINGS_FILE


def prepare(config: ConfigSource = None, *, overwrite: bool = False, record_groups: int = 16, **flags: Any) -> Job:
    """Plan a run for a pipeline of your own, and return the `Job` that the transforms take.

    `flags` are those of `load_config`. A source with no path or dataset is fed by `ToBlocks`, which splits its records
    into `record_groups` groups; a worker holds one group in memory. Such a run starts anew each time.
    """
    if record_groups < 1:
        raise ConfigError(f"record_groups is {record_groups}; set it to 1 or more.")
    checked = load_config(config, **flags)
    checked.check_output()
    return claim_output(draft_plan(checked, record_groups=record_groups), overwrite=overwrite, append=False)


def claim_output(draft: Draft, *, overwrite: bool, append: bool) -> Job:
    folder = Folder(str(draft.plan.config.output), draft.access.storage)
    try:
        course = choose_course(draft, folder, overwrite=overwrite, append=append)
        workspace = Workspace(folder, course.plan.run)
        _store(draft, course, workspace)
    except RunError as error:  # no work has begun, so an output that can't be written is a mistake in the command
        raise ConfigError(str(error)) from error
    plan, config = course.plan, course.plan.config
    tokenizer = plan.tokenizer or workspace.trained_tokenizer()
    if tokenizer and config.tokenizer.train:
        save_model(folder.read(f"{TOKENIZER}/{tokenizer.file}"), config.tokenizer.path, folder.storage)
    trains = config.tokenizes and tokenizer is None
    return Job(
        output=folder.url,
        run=plan.run,
        access=draft.access,
        versions=tokenizer.versions if tokenizer else {"sentencepiece": version("sentencepiece")} if trains else {},
        beam_tok_version=beam_tok.__version__,
        resumes=course.action != "start",
        trains=trains,
        decides=bool(config.corpus_decisions) and not folder.exists(workspace.decision_path),
    )


def _store(draft: Draft, course: Course, workspace: Workspace) -> None:
    """In an order that leaves a folder which the next launch understands, wherever this one is killed."""
    folder = workspace.folder
    if course.action == "start":
        folder.write(OWNER, workspace.run.encode())
        manifest, *others = stale_files(folder)
        for path in (manifest, PLAN, *others):
            folder.remove(path)
        for name in {path.split("/")[1] for path in folder.sizes(WORK) if path.count("/") > 1}:
            folder.remove_folder(f"{WORK}/{name}")
    elif course.action == "append":
        folder.remove(MANIFEST)
    folder.update(OWNER, workspace.run.encode())
    if course.plan.tokenizer and (files := draft.tokenizer_files):
        contents = files.contents
        if files.main == MODEL_FILE and (SETTINGS_FILE not in contents or files.is_ours):
            contents = contents | transformers_files(files.content)
        for name, content in contents.items():
            folder.update(f"{TOKENIZER}/{name}", content)
    pages = workspace.write_units(course.new_units, course.plan.pages)
    folder.update(PLAN, course.plan.model_copy(update={"pages": pages}).model_dump_json().encode())
