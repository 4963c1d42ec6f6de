"""Reading a tokenizer's special tokens, handling its prefix space, and choosing BOS, EOS and pad.

The choices follow `transformers`. The "settings" are the files beside the tokenizer, such as tokenizer_config.json. The
"template" is the tokenizer's post-processor, which adds ids around a text. A "role" is bos, eos, pad or the like.

The rules for BOS were checked against `transformers` 4.57 and 5.27. Version 4 lets `add_bos_token` replace the template
for some classes, and version 5 mostly follows the template. Where the two disagree, the launcher warns.
"""

import functools
import re
from typing import Any, NamedTuple

import orjson

from beam_tok.config import TokenizerConfig
from beam_tok.errors import ConfigError
from beam_tok.output.manifest import TokenizerInfo
from beam_tok.tokens.engines import Reference, SentencePiece, WithAddedTokens, is_sentencepiece, parse_model
from beam_tok.tokens.files import (
    ADDED_FILE,
    JSON_FILE,
    MODEL_SETTINGS_FILE,
    NAMES_FILE,
    SETTINGS_FILE,
    TokenizerFiles,
    parse_spec,
)
from beam_tok.tokens.lost_text import is_byte_level

_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")  # in the order in which `transformers` adds them
_TAG = re.compile(r"<.+>|\[.+\]")
_SENTINEL = re.compile(r"<extra_id_\d+>")

Entry = dict[str, Any]  # a token's "content", and any other properties that the files give it


class Settings:
    """What the files beside a tokenizer say about its special and added tokens."""

    def __init__(self, files: TokenizerFiles, reference: Reference, spec: dict[str, Any]) -> None:
        self.name, self.family, self.reference = files.name, files.family, reference
        self._old_list = files.settings(ADDED_FILE)
        self._names, self._added_in_file = files.settings(NAMES_FILE), spec.get("added_tokens", ())
        self._own, self._model = files.settings(SETTINGS_FILE), files.settings(MODEL_SETTINGS_FILE)
        self.added_tokens = self._beyond_the_vocabulary()
        self.vocabulary = WithAddedTokens(reference, self.added_tokens)

    @functools.cached_property
    def _listed(self) -> dict[int, dict[str, Any]]:
        listed = self._own.get("added_tokens_decoder")
        entries = listed.items() if isinstance(listed, dict) else ()
        return {int(key): entry for key, entry in entries if key.isdecimal() and isinstance(entry, dict)}

    def _beyond_the_vocabulary(self) -> dict[int, str]:
        """Return the declared tokens that the tokenizer's own file lacks, up to the first with a wrong id."""
        added: dict[int, str] = {}
        new = (entry for entry in self.declared_tokens if self.reference.token_id(entry["content"]) is None)
        for token_id, entry in enumerate(new, self.reference.vocab_size):
            if entry.get("id", token_id) != token_id:
                break
            added[token_id] = entry["content"]
        return added

    @property
    def declared_tokens(self) -> list[Entry]:
        """The added tokens that the files beside the tokenizer declare, in the order in which they get their ids.

        An entry has an "id" only if the files state one.
        """
        named, extra = self._named_entries(), self._extra_entries()
        special = {entry["content"] for entry in named + extra}
        if "added_tokens_decoder" in self._own:
            numbered = [{"special": False, **entry, "id": number} for number, entry in self._listed.items()]
        else:
            numbered = [
                {"content": text, "id": number, "special": text in special, "normalized": text not in special}
                for text, number in self._old_list.items()
                if type(number) is int
            ]
        listed = {entry["content"]: entry for entry in _entries(sorted(numbered, key=lambda entry: entry["id"]))}

        def is_new(entry: Entry) -> bool:
            return entry["content"] not in listed and self.reference.token_id(entry["content"]) is None

        # A role's token that nothing else declares may be a mistake, which is reported when the role is chosen. Such a
        # token is added only if the ids of later tokens depend on it. A role that is filled by plain text, such as "!",
        # adds no token.
        has_later = any(map(is_new, extra))
        named = [each for each in named if (has_later if is_new(each) else _TAG.fullmatch(each["content"]))]
        for entry in named + extra:
            listed.setdefault(entry["content"], {**entry, "special": True})
        return list(listed.values())

    @property
    def _stated(self) -> dict[str, Any]:
        return self._names | self._own if "added_tokens_decoder" in self._own else self._own | self._names

    def _named_entries(self) -> list[Entry]:
        return _entries([self._stated.get(f"{role}_token") for role in _ROLES])

    def _extra_entries(self) -> list[Entry]:
        """Return the special tokens outside the usual roles. Named ones, such as image_token, come first."""
        stated = self._stated
        own = [v for key, v in stated.items() if key.endswith("_token") and key.removesuffix("_token") not in _ROLES]
        for key in ("extra_special_tokens", "additional_special_tokens"):
            for settings in [self._own] if "added_tokens_decoder" in self._own else [self._own, self._names]:
                found = settings.get(key)
                own += found.values() if isinstance(found, dict) else found if isinstance(found, list) else ()
        entries = _entries(own)
        if self.family == "t5":  # T5 numbers its sentinels in reverse
            sentinels = [entry for entry in entries if _SENTINEL.fullmatch(entry["content"])]
            return [*sorted(sentinels, key=lambda entry: -int(entry["content"][10:-1])), *entries]
        return entries

    @property
    def listed_tokens(self) -> list[Entry]:
        """The declared tokens that the tokenizer's own file has, with their ids there."""
        entries = (entry | {"id": self.reference.token_id(entry["content"])} for entry in self.declared_tokens)
        return [entry for entry in entries if entry["id"] is not None]

    @property
    def space_after_tokens(self) -> bool:
        """Whether a .model's prefix space also goes before text that follows an added token."""
        return self._own.get("legacy") is not False

    @property
    def prefix_space_in_5(self) -> str:
        """The `prepend_scheme` that `transformers` 5 gives the Llama class, whatever its tokenizer.json says."""
        if self._own.get("add_prefix_space") is False:
            return "never"
        return "always" if self._own.get("legacy") else "first"

    @property
    def named_tokens(self) -> dict[str, str]:
        """The variables such as bos_token that a chat template gets.

        BOS and EOS have defaults if no file names them.
        """
        stated = self._own | self._names
        named = {key: self.token(key.removesuffix("_token")) for key in stated if key.endswith("_token")}
        for role in ("bos", "eos"):
            if f"{role}_token" not in stated and (token_id := self.token_id(role)) is not None:
                named[f"{role}_token"] = self.vocabulary.token(token_id)
        if isinstance(extra := stated.get("extra_special_tokens"), dict):
            named |= extra
        return {key: token for key, token in named.items() if isinstance(token, str)}

    def adds(self, role: str) -> bool | None:
        """Return the setting add_bos_token or add_eos_token, or None if it is unset."""
        flag = self._own.get(f"add_{role}_token")
        return None if flag is None else bool(flag)

    def token(self, role: str) -> str | None:
        """Return the token that the files name for a role.

        special_tokens_map.json takes precedence over an old tokenizer_config.json, which is one that lists no added
        tokens.
        """
        both = [self._own, self._names]
        for settings in both if "added_tokens_decoder" in self._own else reversed(both):
            named = settings.get(f"{role}_token")
            named = named.get("content") if isinstance(named, dict) else named
            if named and isinstance(named, str):
                return named
        return None

    def lacks(self, role: str) -> bool:
        """Return whether the files name a token for this role that is not in the vocabulary."""
        token = self.token(role)
        return token is not None and self.vocabulary.token_id(token) is None

    def token_id(self, role: str) -> int | None:
        if token := self.token(role):
            return self.vocabulary.token_id(token)
        if isinstance(self.reference, SentencePiece):  # the model's config may number its pieces differently
            own = int(getattr(self.reference.processor, f"{role}_id")())
            return own if own >= 0 else None
        return next(filter(self._is_special, self.ids_in_model_config(role)), None)

    def ids_in_model_config(self, role: str) -> list[int]:
        stated = self._model.get(f"{role}_token_id")
        return [each for each in (stated if isinstance(stated, list) else [stated]) if type(each) is int]

    def _is_special(self, token_id: int) -> bool:
        """Return whether an id is a special token. A model's config.json often has stale ids from another model."""
        listed = [*self._added_in_file, *self._listed.values()]
        special = (str(entry.get("content")) for entry in listed if entry.get("special"))
        return token_id in map(self.vocabulary.token_id, special)


def _entries(tokens: list[Any]) -> list[Entry]:
    """Turn tokens into entries. The files give a token as a string or an object; other values are ignored."""
    entries = (token if isinstance(token, dict) else {"content": token} for token in tokens)
    return [entry for entry in entries if isinstance(entry.get("content"), str) and entry["content"]]


_SPACE_REMOVERS = ("WhitespaceSplit", "Whitespace", "BertPreTokenizer")


def normalizer_prepends(spec: dict[str, Any]) -> bool:
    normalizer = spec.get("normalizer") or {}
    return any(step.get("type") == "Prepend" for step in normalizer.get("normalizers", [normalizer]))


def _prefix_space(spec: dict[str, Any]) -> str:
    if normalizer_prepends(spec):
        return "even before a space"
    splitter = spec.get("pre_tokenizer") or {}
    for step in splitter.get("pretokenizers", [splitter]):
        if step.get("type") == "Metaspace" and step.get("add_prefix_space") is not False:
            return str(step.get("prepend_scheme", "always"))
    return "never"


def doubts_about_spaces(settings: Settings, spec: dict[str, Any]) -> list[str]:
    """Return a warning if `transformers` 5 would place the prefix space differently.

    That hardly affects plain text, but it affects each turn of a conversation.
    """
    if settings.family != "llama" or not spec or is_byte_level(spec):
        return []
    if _prefix_space(spec) == settings.prefix_space_in_5:
        return []
    return [
        f"Conversations get the ids of the {JSON_FILE} of {settings.name}. transformers 5 may rebuild this tokenizer, "
        "and then places the prefix space after a control token otherwise. For its ids, load the tokenizer there, "
        "and set tokenizer.path to the folder that save_pretrained writes."
    ]


def without_prefix_space(info: TokenizerInfo, content: bytes) -> bytes:
    """Return the tokenizer's file, changed so that it neither adds a space before a text nor strips spaces from it."""
    if is_sentencepiece(info.file):
        model = parse_model(content)
        model.normalizer_spec.add_dummy_prefix = model.normalizer_spec.remove_extra_whitespaces = False
        return bytes(model.SerializeToString())
    spec = parse_spec(content)
    splitter = spec.get("pre_tokenizer")
    # T5 removes all spaces, and lets Metaspace put one before each word.
    removed = ("Prepend", "Strip", *(_SPACE_REMOVERS if b'"Metaspace"' in orjson.dumps(splitter) else ()))
    changes = {key: _keeping_spaces(spec[key], removed) for key in ("normalizer", "pre_tokenizer") if spec.get(key)}
    if any(token.get("lstrip") or token.get("rstrip") for token in spec.get("added_tokens") or ()):
        changes["added_tokens"] = [token | {"lstrip": False, "rstrip": False} for token in spec["added_tokens"]]
    return content if all(spec[key] == value for key, value in changes.items()) else orjson.dumps(spec | changes)


def _keeping_spaces(step: dict[str, Any], removed: tuple[str, ...]) -> Any:
    """Return a normalizer or pre-tokenizer without its prefix space, and without steps of the `removed` types."""
    if step.get("type") in removed:
        return None
    if key := next((key for key in ("normalizers", "pretokenizers") if key in step), None):
        return step | {key: [kept for each in step[key] if (kept := _keeping_spaces(each, removed))]}
    if step.get("type") == "Metaspace":
        return {key: value for key, value in step.items() if key != "add_prefix_space"} | {"prepend_scheme": "never"}
    return step | {"add_prefix_space": False} if step.get("add_prefix_space") else step


_TURN_ENDS = ("<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<|end|>", "<|END_OF_TURN_TOKEN|>", "<|return|>")
_USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
_USUAL_PADS = ("<pad>", "[PAD]")
# For these classes, `transformers` 4 replaces the template with what the settings say. Each has a default BOS.
_REBUILT = {"llama": "<s>", "codellama": "<s>", "gemma": "<bos>", "cohere": "<BOS_TOKEN>", "gptneox": "<|endoftext|>"}
# These classes wrap a .model in code that adds tokens or renumbers the pieces.
_WRAPPED = ("xlmroberta", "camembert", "mbart", "mbart50", "nllb", "xglm", "albert", "debertav2", "bigbird", "xlnet")


class Choice(NamedTuple):
    id: int | None
    warning: str | None = None


class Ends(NamedTuple):
    bos: int | None
    eos: int | None
    pad: int | None


def choose_ends(
    settings: Settings, config: TokenizerConfig, before: list[int], after: list[int], *, has_plain_text: bool
) -> tuple[Ends, list[str]]:
    """Choose the ids of BOS, EOS and pad, and return them with any warnings.

    `before` and `after` are the ids that the tokenizer's template puts around a text.
    """
    bos = _bos(settings, before) if config.bos == "auto" else _given(settings, "bos", config.bos)
    eos = _eos(settings, after, has_plain_text) if config.eos == "auto" else _given(settings, "eos", config.eos)
    pad = _pad(settings, eos.id) if config.pad == "auto" else _given(settings, "pad", config.pad)
    return Ends(bos.id, eos.id, pad.id), [choice.warning for choice in (bos, eos, pad) if choice.warning]


def _given(settings: Settings, role: str, setting: str | int) -> Choice:
    if setting == "none":
        return Choice(None)
    found = settings.vocabulary.token_id(setting) if isinstance(setting, str) else setting
    if found is None or found >= settings.vocabulary.vocab_size:
        raise ConfigError(
            f'tokenizer.{role} is "{setting}", which the tokenizer doesn\'t have. '
            f"Give one of its tokens or ids, or none.{_candidate(settings)}"
        )
    return Choice(found)


def _bos(settings: Settings, before: list[int]) -> Choice:
    template, asked = _only(settings, "bos", before), settings.adds("bos")
    if asked and settings.lacks("bos") and _follows_settings(settings):
        raise _lacking(settings, "bos")
    in_4, in_5 = _bos_in_transformers(settings, template)
    bos = in_5 if asked is None else in_4
    if not (doubt := _doubt_about_bos(settings, in_4, in_5)):
        return Choice(bos)
    return Choice(
        bos,
        f"The BOS of {settings.name} is in doubt: {doubt}. Documents will start with {_shown(settings, bos)}. "
        "Set tokenizer.bos to the token that your model expects, or to none.",
    )


def _doubt_about_bos(settings: Settings, in_4: int | None, in_5: int | None) -> str | None:
    asked, first, second = settings.adds("bos"), _shown(settings, in_4), _shown(settings, in_5)
    if in_4 != in_5 and settings.family is None:
        return f"its settings start a text with {first}, and its template with {second}"
    if in_4 != in_5:
        return f"transformers 4 starts a text with {first}, and 5 with {second}"
    if asked is not None and asked != (in_4 is not None):
        cause = "names no such token" if _follows_settings(settings) else "its template says otherwise"
        return f"{SETTINGS_FILE} has add_bos_token: {str(asked).lower()}, but {cause}"
    if isinstance(settings.reference, SentencePiece) and settings.family in _WRAPPED:
        return f"transformers adds tokens to this .model, or renumbers it; for those ids, give its {JSON_FILE}"
    return None


def _follows_settings(settings: Settings) -> bool:
    return isinstance(settings.reference, SentencePiece) or settings.family in (None, *_REBUILT)


def _bos_in_transformers(settings: Settings, template: int | None) -> tuple[int | None, int | None]:
    """Return the id that `transformers` 4 puts before a text, and the one that version 5 puts there."""
    asked, family = settings.adds("bos"), settings.family
    if not _follows_settings(settings) or (asked is None and family not in _REBUILT):
        return template, template
    default = settings.vocabulary.token_id(_REBUILT[family]) if family in _REBUILT else None
    named = settings.token_id("bos")
    start = _first(named, template, default) if settings.token("bos") else _first(template, default, named)
    in_4 = start if (family != "gptneox" if asked is None else asked) else None
    if asked is not None and isinstance(settings.reference, SentencePiece):
        return in_4, in_4
    return in_4, {"codellama": start, "gptneox": None}.get(family or "", template)


def _eos(settings: Settings, after: list[int], has_plain_text: bool) -> Choice:
    template, named = _only(settings, "eos", after), settings.token_id("eos")
    if template is None and named is None:
        raise _lacking(settings, "eos") if settings.lacks("eos") else _no_eos(settings)
    if settings.token("eos") and _follows_settings(settings) and len({template, named} - {None}) == 2:
        eos = named if settings.adds("eos") and settings.family else template
        return Choice(
            eos,
            f"The EOS of {settings.name} is in doubt: its settings name {_shown(settings, named)}, and its template "
            f"ends a text with {_shown(settings, template)}. Documents will end with {_shown(settings, eos)}. "
            "Set tokenizer.eos to the token that your model expects.",
        )
    eos = _first(template, named)
    if has_plain_text and eos is not None and (token := settings.vocabulary.token(eos)) in _TURN_ENDS:
        return Choice(
            eos,
            f"Documents will end with {token}, which ends a chat turn. "
            f"For pretraining, set tokenizer.eos to the end-of-text token.{_candidate(settings)}",
        )
    return Choice(eos)


def _pad(settings: Settings, eos: int | None) -> Choice:
    # A bare tokenizer.json has no place to name its pad token, but may hold one.
    usual = () if isinstance(settings.reference, SentencePiece) else _USUAL_PADS
    pad = _first(settings.token_id("pad"), *map(settings.vocabulary.token_id, usual), eos, settings.token_id("eos"))
    if not settings.lacks("pad"):
        return Choice(pad)
    return Choice(
        pad,
        f'The settings of {settings.name} name the pad token "{settings.token("pad")}", which the tokenizer doesn\'t '
        f"have. Rows will be padded with {_shown(settings, pad)}. To choose, set tokenizer.pad.",
    )


def _lacking(settings: Settings, role: str) -> ConfigError:
    return ConfigError(
        f'The settings of {settings.name} name "{settings.token(role)}" as {role.upper()}, which the tokenizer '
        f"doesn't have. Give a {JSON_FILE} that has it, or set tokenizer.{role} to a token, or to none."
        f"{_candidate(settings) if role == 'eos' else ''}"
    )


def _no_eos(settings: Settings) -> ConfigError:
    stated = settings.ids_in_model_config("eos")
    stale = f": {MODEL_SETTINGS_FILE} gives the id {stated[0]}, which is no special token of it" if stated else ""
    return ConfigError(
        f"The files of {settings.name} name no end-of-document token{stale}. "
        f"Set tokenizer.eos to a token, or to none.{_candidate(settings)}"
    )


def _only(settings: Settings, role: str, ids: list[int]) -> int | None:
    if len(ids) > 1:
        raise ConfigError(
            f"The template of {settings.name} adds the ids {ids}. Set tokenizer.{role} to one token, or none."
        )
    return _first(*ids)


def _first(*ids: int | None) -> int | None:
    return next((token for token in ids if token is not None), None)


def _shown(settings: Settings, token_id: int | None) -> str:
    return "no token" if token_id is None else f'"{settings.vocabulary.token(token_id)}"'


def _candidate(settings: Settings) -> str:
    held = (token for token in _USUAL_ENDS if settings.vocabulary.token_id(token) is not None)
    return next((f' It has "{token}".' for token in held), "")
