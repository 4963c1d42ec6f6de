"""Fetching a tokenizer's files: from a folder, a file, a URL or the Hub."""

import codecs
import functools
import json
import os
import re
from dataclasses import dataclass
from typing import Any

import orjson

from beam_tok.config import TokenizerConfig
from beam_tok.errors import ConfigError, RunError
from beam_tok.storage import Storage, absolute, is_local, join
from beam_tok.storage.remote import RateLimitError, waiting_out_limits
from beam_tok.storage.secrets import reveal
from beam_tok.storage.urls import base_name
from beam_tok.tokens.vocabularies import BadVocabulary, from_vocabulary

JSON_FILE = "tokenizer.json"
MODEL_FILE = "tokenizer.model"
SETTINGS_FILE = "tokenizer_config.json"
NAMES_FILE = "special_tokens_map.json"
ADDED_FILE = "added_tokens.json"
MODEL_SETTINGS_FILE = "config.json"
# A key of tokenizer_config.json in a folder that holds both forms. It names the one that defines the ids.
PREFERRED_FILE = "beam_tok_file"
TEMPLATES_FOLDER = "additional_chat_templates"
TEMPLATE_FILES = {"default": "chat_template.jinja", "tool_use": f"{TEMPLATES_FOLDER}/tool_use.jinja"}
TEMPLATE_JSON = "chat_template.json"

_BESIDE = (SETTINGS_FILE, NAMES_FILE, ADDED_FILE, MODEL_SETTINGS_FILE, TEMPLATE_JSON, *TEMPLATE_FILES.values())
ALL_FILES = (JSON_FILE, MODEL_FILE, *_BESIDE)
_MODEL_NAMES = (MODEL_FILE, "spiece.model", "sentencepiece.bpe.model", "sentencepiece.model", "spm.model")
_BPE_VOCABULARY, _MERGES, _WORD_PIECES = "vocab.json", "merges.txt", "vocab.txt"
# If the settings name no tokenizer class, the model's type decides. Types that aren't listed have their class's name.
_FAMILY_OF_TYPE = {
    **dict.fromkeys(("mistral", "mixtral", "phi3", "phimoe", "jamba", "deepseekv2", "deepseekv3"), "llama"),
    **dict.fromkeys(("gemma2", "gemma3", "gemma3text", "recurrentgemma"), "gemma"),
    **dict.fromkeys(("olmo", "olmo2", "olmoe", "mpt", "mamba", "stablelm"), "gptneox"),
    "cohere2": "cohere",
}
_EXAMPLES = {"tokenizer": "openai-community/gpt2", "model": "HuggingFaceFW/fineweb-edu-classifier"}
HUB_NAME = re.compile(r"(?P<name>(?:\w[\w.-]*/)?\w[\w.-]*)(?:@(?P<revision>[\w./-]+))?")


@dataclass(frozen=True)
class TokenizerFiles:
    name: str  # as the user gave it
    main: str  # JSON_FILE or MODEL_FILE
    contents: dict[str, bytes]

    @property
    def content(self) -> bytes:
        return self.contents[self.main]

    @property
    def is_ours(self) -> bool:
        """Whether beam-tok trained this tokenizer."""
        return PREFERRED_FILE in self.settings(SETTINGS_FILE)

    @property
    def family(self) -> str | None:
        """The tokenizer's class in `transformers`, such as "llama". None if it has no class, or uses custom code."""
        own, model = self.settings(SETTINGS_FILE), self.settings(MODEL_SETTINGS_FILE)
        if "auto_map" in own:
            return None
        if named := own.get("tokenizer_class") or model.get("tokenizer_class"):
            return str(named).removesuffix("Fast").removesuffix("Tokenizer").lower()
        model_type = str(model.get("model_type") or "").replace("_", "").replace("-", "")
        return _FAMILY_OF_TYPE.get(model_type, model_type) or None

    def settings(self, file: str) -> dict[str, Any]:
        return _parse_settings(self.contents.get(file), f"{file} of {self.name}")

    @functools.cached_property
    def spec(self) -> dict[str, Any]:
        """The parsed tokenizer.json, or an empty dict for a .model. Callers share it, so they must not change it."""
        spec: dict[str, Any] = parse_spec(self.content) if self.main == JSON_FILE else {}
        return spec


def parse_spec(content: bytes) -> Any:
    return orjson.loads(content.removeprefix(codecs.BOM_UTF8))


def _parse_settings(content: bytes | None, shown: str) -> dict[str, Any]:
    try:
        # Unlike orjson, Python's parser accepts the Infinity that some published files hold.
        settings = json.loads(content or b"{}")
    except ValueError as error:
        raise ConfigError(f"{shown} is not valid JSON ({error}). Correct or remove it.") from None
    return settings if isinstance(settings, dict) else {}


def fetch_tokenizer(config: TokenizerConfig, storage: Storage) -> TokenizerFiles | None:
    """Return the tokenizer's files.

    Return None if the config gives no path, or the tokenizer is still to be trained.
    """
    given = config.path
    if given is None:
        return None
    url = absolute(given)
    try:
        if storage.stat(url):
            return _from_file(given, url, config, storage)
        if config.train:
            return None
        is_file_name = base_name(url).lower().endswith((".model", ".json", ".txt"))
        if not is_file_name and (not is_local(url) or os.path.isdir(url)):
            return _from_folder(given, url, config, storage)
    except OSError as error:
        raise ConfigError(f"Can't read the tokenizer {given}: {error}. Check your access to it.") from error
    if not is_file_name and (match := HUB_NAME.fullmatch(given)):
        folder = _download(match["name"], config.revision or match["revision"], storage)
        return _from_folder(given, folder, config, storage)
    training = (
        " To make one, add `train: {vocab_size: 32000}` under tokenizer, or run "
        "`beam-tok train-tokenizer --input DATA --to FILE.model`."
    )
    raise ConfigError(
        f"There is no tokenizer at {given}. Check the path.{training if given.endswith('.model') else ''}"
    )


def _beside(folder: str, config: TokenizerConfig, storage: Storage) -> dict[str, bytes]:
    names = (*_BESIDE, *_named_template(config))
    return {name: content for name in names if (content := storage.read_if_present(join(folder, name))) is not None}


def _named_template(config: TokenizerConfig) -> list[str]:
    """Return the file that `chat_template` refers to, if it may be the name of one of the tokenizer's own templates."""
    is_name = re.fullmatch(r"[\w-]{1,100}", config.chat_template or "")
    return [f"{TEMPLATES_FOLDER}/{config.chat_template}.jinja"] if is_name else []


def _from_file(given: str, url: str, config: TokenizerConfig, storage: Storage) -> TokenizerFiles:
    name = base_name(url)
    # Settings files beside a file with an unusual name may belong to another tokenizer.
    is_usual = name in (JSON_FILE, *_MODEL_NAMES, _BPE_VOCABULARY, _MERGES, _WORD_PIECES)
    beside = _beside(url.rpartition("/")[0], config, storage) if is_usual else {}
    for ending in (_BPE_VOCABULARY, _MERGES, _WORD_PIECES):
        start = url.removesuffix(ending)
        if start != url and (files := _from_vocabulary(given, start, beside, storage, ending != _WORD_PIECES)):
            return files
    main = JSON_FILE if name.lower().endswith(".json") else MODEL_FILE
    return TokenizerFiles(given, main, {**beside, main: storage.read(url)})


def _from_vocabulary(
    given: str, start: str, beside: dict[str, bytes], storage: Storage, has_merges: bool
) -> TokenizerFiles | None:
    """Convert the files whose paths begin with `start`, such as tok/ or tok/gpt2-. Return None if one is missing."""
    vocabulary = storage.read_if_present(start + (_BPE_VOCABULARY if has_merges else _WORD_PIECES))
    merges = storage.read_if_present(start + _MERGES) if has_merges else None
    if vocabulary is None or (has_merges and merges is None):
        return None
    files = TokenizerFiles(given, JSON_FILE, beside)
    own, names = files.settings(SETTINGS_FILE), files.settings(NAMES_FILE)
    try:
        if "auto_map" in own:
            raise BadVocabulary("it splits text with code of its own")
        stated = names | own if "added_tokens_decoder" in own else own | names
        spec, defaults = from_vocabulary(vocabulary, merges, files.family, stated)
    except BadVocabulary as error:
        raise ConfigError(
            f"Can't load the tokenizer {given}: {error}. "
            f"Check its files, or give the {JSON_FILE} that save_pretrained of transformers writes for it."
        ) from None
    made = {JSON_FILE: orjson.dumps(spec), SETTINGS_FILE: json.dumps(own | defaults, indent=2).encode()}
    return TokenizerFiles(given, JSON_FILE, beside | made)


def _from_folder(given: str, folder: str, config: TokenizerConfig, storage: Storage) -> TokenizerFiles:
    beside = _beside(folder, config, storage)
    preferred = _parse_settings(beside.get(SETTINGS_FILE), join(folder, SETTINGS_FILE)).get(PREFERRED_FILE)
    for name in (*_MODEL_NAMES, JSON_FILE) if preferred == MODEL_FILE else (JSON_FILE, *_MODEL_NAMES):
        if (content := storage.read_if_present(join(folder, name))) is not None:
            main = JSON_FILE if name == JSON_FILE else MODEL_FILE
            return TokenizerFiles(given, main, {**beside, main: content})
    models = [entry.path for entry in storage.glob(join(folder, "*.model"), literal_part=len(folder))]
    if len(models) == 1:
        return TokenizerFiles(given, MODEL_FILE, {**beside, MODEL_FILE: storage.read(models[0])})
    for has_merges in (True, False):
        if files := _from_vocabulary(given, f"{folder.rstrip('/')}/", beside, storage, has_merges):
            return files
    raise ConfigError(
        f"{given} holds no {JSON_FILE}, {_BPE_VOCABULARY} with {_MERGES}, or {_WORD_PIECES}, and not just one .model "
        f"file. Give the tokenizer's file itself. For a tiktoken file, save_pretrained of transformers writes a "
        f"{JSON_FILE}."
    )


def _download(name: str, revision: str | None, storage: Storage) -> str:
    fetch = functools.partial(download_model_files, name, revision, storage, what="tokenizer")
    folder = fetch([JSON_FILE, *_BESIDE, f"{TEMPLATES_FOLDER}/*.jinja"])
    others = ["*.model", _BPE_VOCABULARY, _MERGES, _WORD_PIECES]
    return folder if os.path.exists(os.path.join(folder, JSON_FILE)) else fetch(others)


def download_model_files(name: str, revision: str | None, storage: Storage, patterns: list[str], *, what: str) -> str:
    """Download a model's matching files to the Hub's cache on this machine. Return their folder, named for the commit.

    `what` says in errors what the files are for.
    """
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    token = reveal(storage.options.get("hf", {}).get("token"))

    def download() -> str:
        return str(snapshot_download(name, revision=revision, token=token, allow_patterns=patterns))

    try:
        with disable_progress_bars():
            return absolute(waiting_out_limits(download))
    except RateLimitError:
        raise
    except errors.GatedRepoError:
        raise ConfigError(f"The {what} {name} is gated. Accept its terms on the Hub, and set HF_TOKEN.") from None
    except errors.RevisionNotFoundError:
        raise ConfigError(f'The {what} {name} has no revision "{revision}". Check it on the Hub.') from None
    except Exception as error:
        status = getattr(getattr(error.__cause__ or error, "response", None), "status_code", None)
        if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError) or status in (401, 403, 404):
            raise ConfigError(
                f'The {what} "{name}" is no local path, and the Hub has no such model that you may read. '
                f"Check the name, such as {_EXAMPLES[what]}; for a private model, set HF_TOKEN."
            ) from None
        raise RunError(
            f"Can't fetch the {what} {name} from the Hub ({type(error).__name__}). "
            "Check the name and the network, or give a local folder."
        ) from error
