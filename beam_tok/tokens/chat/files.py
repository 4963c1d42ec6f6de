"""Finding a tokenizer's chat templates, and all else that a render depends on."""

import datetime
from dataclasses import replace

from beam_tok.config import TokenizerConfig
from beam_tok.errors import ConfigError, listed
from beam_tok.output.manifest import Stored, TokenizerInfo
from beam_tok.storage import Storage, absolute
from beam_tok.tokens.engines import load_reference
from beam_tok.tokens.files import SETTINGS_FILE, TEMPLATE_FILES, TEMPLATE_JSON, TEMPLATES_FOLDER, TokenizerFiles
from beam_tok.tokens.special_ids import Settings

TRAINED_TOKENS = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}


class Chat(Stored):
    """A run's chat templates and their variables. They are in the plan, so that a resume notices a change."""

    templates: dict[str, str]  # "default", and "tool_use" if there is one
    variables: dict[str, str]  # such as bos_token
    date: datetime.date

    @property
    def files(self) -> dict[str, bytes]:
        """The templates, as files for the output's tokenizer folder."""
        return {TEMPLATE_FILES[name]: source.encode() for name, source in self.templates.items()}

    def saved_with(self, files: TokenizerFiles) -> TokenizerFiles:
        others = {name: own for name, own in files.contents.items() if not name.startswith(TEMPLATES_FOLDER)}
        return replace(files, contents=others | self.files)


def find_chat(
    config: TokenizerConfig, files: TokenizerFiles | None, info: TokenizerInfo | None, storage: Storage
) -> Chat:
    """Find the templates to use. `files` and `info` are None if the tokenizer has still to be trained."""
    own = _own_templates(files) if files else {}
    if given := config.chat_template:
        templates = {"default": own[given] if given in own else _given_template(given, storage)}
    elif "default" in own:
        templates = {name: own[name] for name in TEMPLATE_FILES if name in own}
    else:
        found = f"only the chat templates {listed(own)}" if own else "no chat template"
        raise ConfigError(
            f"The tokenizer {files.name if files else 'to be trained'} has {found}. Set tokenizer.chat_template to "
            f"{'one of them, or ' * bool(own)}a .jinja file, or use the tokenizer of an instruction-tuned model."
        )
    variables = _variables(config, files, info) if files and info else TRAINED_TOKENS
    return Chat(templates=templates, variables=variables, date=config.chat_date)


def _own_templates(files: TokenizerFiles) -> dict[str, str]:
    in_files = {
        name.removeprefix(f"{TEMPLATES_FOLDER}/").removesuffix(".jinja") if "/" in name else "default": content
        for name, content in files.contents.items()
        if name.endswith(".jinja")
    }
    if in_files:
        return {name: _text(content, f"The chat template {name} of {files.name}") for name, content in in_files.items()}
    return _in_settings(files, SETTINGS_FILE) or _in_settings(files, TEMPLATE_JSON)


def _in_settings(files: TokenizerFiles, file: str) -> dict[str, str]:
    found = files.settings(file).get("chat_template") or {}
    if isinstance(found, list):
        found = {each.get("name"): each.get("template") for each in found if isinstance(each, dict)}
    named = found if isinstance(found, dict) else {"default": found}
    return {str(name): source for name, source in named.items() if isinstance(source, str)}


def _given_template(given: str, storage: Storage) -> str:
    if "{{" in given or "{%" in given:
        return given
    try:
        content = storage.read(absolute(given))
    except OSError as error:
        raise ConfigError(f"Can't read tokenizer.chat_template {given}: {error}. Check the path.") from error
    if not given.lower().endswith(".json"):
        return _text(content, given)
    if source := _in_settings(TokenizerFiles(given, TEMPLATE_JSON, {TEMPLATE_JSON: content}), TEMPLATE_JSON).get(
        "default"
    ):
        return source
    raise ConfigError(f'{given} holds no "chat_template". Set tokenizer.chat_template to a .jinja file.')


def _text(content: bytes, shown: str) -> str:
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ConfigError(f"{shown} is not UTF-8. Save it as UTF-8.") from None


def _variables(config: TokenizerConfig, files: TokenizerFiles, info: TokenizerInfo) -> dict[str, str]:
    """Return the named tokens for a template. The config's BOS and EOS serve only where the files name none."""
    settings = Settings(files, load_reference(files.main, files.content, info.special_tokens), files.spec)
    given = {"bos_token": config.bos != "auto" and info.bos_token, "eos_token": config.eos != "auto" and info.eos_token}
    return {name: token for name, token in given.items() if token} | settings.named_tokens
