"""Keeping a trained model at the user's own path."""

from beam_tok.errors import ConfigError, RunError
from beam_tok.storage import Storage
from beam_tok.tokenization.training import is_our_model


def check_replaceable(path: str, storage: Storage) -> None:
    """A model carries its own record: the settings that it was trained with."""
    content = storage.read_if_present(path)
    if content and not is_our_model(content):
        raise ConfigError(f"{path} is no model that beam-tok trained, so it is never replaced. Give another --to.")


def save_model(model: bytes, path: str | None, storage: Storage, *, replaces: bool = False) -> None:
    try:
        if path and (replaces or not storage.stat(path)):
            storage.write(path, model, temporary_folder=path.rpartition("/")[0])
    except OSError as error:
        raise RunError(
            f"Can't save the tokenizer at {path}: {error}. Give a tokenizer.path that can be written."
        ) from error
