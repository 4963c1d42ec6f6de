"""What a tokenizer's files say about its special tokens, read as `transformers` reads them."""

import functools
import re
from typing import Any

from beam_tok.tokenization.engines import Reference, SentencePiece, WithAddedTokens
from beam_tok.tokenization.files import ADDED_FILE, MODEL_SETTINGS_FILE, NAMES_FILE, SETTINGS_FILE, TokenizerFiles

_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")  # in the order in which `transformers` adds them
_TAG = re.compile(r"<.+>|\[.+\]")
_SENTINEL = re.compile(r"<extra_id_\d+>")

Entry = dict[str, Any]  # a token's "content", and what else the files say of it


class Settings:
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
        """The declared tokens that the tokenizer's own file lacks, as far as the ids that they state are right."""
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

        # A role's token that nothing else declares may be a mistake, which is reported where the role is chosen. It
        # is added only if later tokens' ids depend on it. A role filled by plain text, such as "!", adds no token.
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
        """The special tokens beyond the usual roles: first those with a name, such as image_token."""
        stated = self._stated
        own = [v for key, v in stated.items() if key.endswith("_token") and key.removesuffix("_token") not in _ROLES]
        for key in ("extra_special_tokens", "additional_special_tokens"):
            for settings in [self._own] if "added_tokens_decoder" in self._own else [self._own, self._names]:
                found = settings.get(key)
                own += found.values() if isinstance(found, dict) else found if isinstance(found, list) else ()
        entries = _entries(own)
        if self.family == "t5":  # it numbers its sentinels from the end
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
        """What a chat template gets as bos_token and the like. A class has defaults for what its files leave out."""
        stated = self._own | self._names
        named = {key: self.token(key.removesuffix("_token")) for key in stated if key.endswith("_token")}
        for role in ("bos", "eos"):
            if f"{role}_token" not in stated and (token_id := self.token_id(role)) is not None:
                named[f"{role}_token"] = self.vocabulary.token(token_id)
        if isinstance(extra := stated.get("extra_special_tokens"), dict):
            named |= extra
        return {key: token for key, token in named.items() if isinstance(token, str)}

    def adds(self, role: str) -> bool | None:
        flag = self._own.get(f"add_{role}_token")
        return None if flag is None else bool(flag)

    def token(self, role: str) -> str | None:
        """The names file overrides older settings, which are those that list no added tokens."""
        both = [self._own, self._names]
        for settings in both if "added_tokens_decoder" in self._own else reversed(both):
            named = settings.get(f"{role}_token")
            named = named.get("content") if isinstance(named, dict) else named
            if named and isinstance(named, str):
                return named
        return None

    def lacks(self, role: str) -> bool:
        """Whether the token that is named for this role has no id."""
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
        """A model's config often holds ids that are left over from a template."""
        listed = [*self._added_in_file, *self._listed.values()]
        special = (str(entry.get("content")) for entry in listed if entry.get("special"))
        return token_id in map(self.vocabulary.token_id, special)


def _entries(tokens: list[Any]) -> list[Entry]:
    """The files give a token as its text, or as an object. Anything else is no token."""
    entries = (token if isinstance(token, dict) else {"content": token} for token in tokens)
    return [entry for entry in entries if isinstance(entry.get("content"), str) and entry["content"]]
