"""Storing a tokenizer that the run has trained, in the output and at `tokenizer.path`."""

from beam_tok.config import Config
from beam_tok.errors import RunError
from beam_tok.output.folder import TOKENIZER, Folder
from beam_tok.output.manifest import Fit
from beam_tok.output.ownership import RunRecord
from beam_tok.pipeline.plan.model import Plan
from beam_tok.pipeline.plan.workspace import Workspace
from beam_tok.tokens.added_tokens import with_tokens
from beam_tok.tokens.documents import Encoders
from beam_tok.tokens.files import MODEL_FILE, TokenizerFiles
from beam_tok.tokens.resolve import resolve_tokenizer
from beam_tok.tokens.training import save_model, transformers_files


def store_trained_tokenizer(
    plan: Plan, workspace: Workspace, model: bytes, fits: dict[str, Fit], warnings: list[str]
) -> None:
    """Add the config's extra tokens to a trained model, check it, and store it with its settings files."""
    config = plan.config
    model = with_tokens(
        TokenizerFiles(_name(config), MODEL_FILE, {MODEL_FILE: model}), config.tokenizer.add_tokens
    ).content
    templates = plan.chat.files if plan.chat else {}
    files = TokenizerFiles(_name(config), MODEL_FILE, {MODEL_FILE: model, **transformers_files(model), **templates})
    info = resolve_tokenizer(files, config.tokenizer, config.pack, config.sources)
    warnings = [*warnings, *Encoders(config, info, model, plan.chat).check()]
    _write_files(workspace.folder, {f"{TOKENIZER}/{name}": content for name, content in files.contents.items()})
    trained = info.model_copy(update={"training": fits, "warnings": warnings})
    workspace.note_trained_tokenizer(trained)
    save_model(model, config.tokenizer.path, workspace.folder.storage)


def _write_files(folder: Folder, contents: dict[str, bytes]) -> None:
    """Record the files and write them. Raise an error if that would replace a file that isn't ours."""
    record = RunRecord.read(folder)
    for path, content in contents.items():
        if (there := folder.read_if_present(path)) and there != content and not record.is_ours(path, there):
            raise RunError(f"{folder.url_of(path)} is not beam-tok's. Move it, then run the same command again.")
    record.with_files(contents).write()
    for path, content in contents.items():
        folder.write(path, content)


def _name(config: Config) -> str:
    return config.tokenizer.path or "trained on this corpus"
