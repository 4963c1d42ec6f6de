"""The `secrets` step, which masks private keys, tokens of known forms and passwords in URLs.

A secret is known by its form and never by its randomness, so hashes and other long strings stay. One pass of RE2 finds
the few texts that may hold a secret, and only those are searched for each kind. All patterns here must suit RE2.
"""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import field_validator

from beam_tok.config.values import Words
from beam_tok.curation.columns import texts_of
from beam_tok.curation.step import Judge, Outcome, Step
from beam_tok.errors import listed, suggest

KEY, TOKEN, PASSWORD = "<PRIVATE_KEY>", "<TOKEN>", "<PASSWORD>"

_ALNUM, _BASE64 = "[A-Za-z0-9]", "[A-Za-z0-9+/]"

# The tokens that their issuers mark with a prefix.
_TOKENS = {
    "age_key": "AGE-SECRET-KEY-1[0-9A-Z]{58}",
    "anthropic_key": r"sk-ant-[a-z]+\d\d-[\w-]{20,}",
    "aws_key_id": r"A[KS]IA[0-9A-Z]{16}\b",
    "databricks_token": r"dapi[0-9a-f]{32}\b",
    "digitalocean_token": "do[opr]_v1_[0-9a-f]{64}",
    "docker_token": r"dckr_[op]at_[\w-]{27,}",
    "github_token": rf"gh[oprsu]_{_ALNUM}{{36,}}|github_pat_\w{{50,}}",
    "gitlab_token": r"gl(?:pat|ptt|rt|dt)-[\w-]{20,}(?:\.\w\w\.\w{9})?",
    "google_key": r"AIza[\w-]{35,}|GOCSPX-[\w-]{28,}|ya29\.(?:\w\.)?[\w-]{30,}",
    "groq_key": f"gsk_{_ALNUM}{{52,}}",
    "huggingface_token": rf"(?:hf|api_org)_{_ALNUM}{{34,40}}\b",
    "jwt": r"eyJ[\w-]{10,}\.eyJ[\w-]{10,}\.[\w-]{20,}",
    "npm_token": f"npm_{_ALNUM}{{36,}}",
    "openai_key": rf"sk-(?:{_ALNUM}{{32,}}|(?:proj|svcacct|admin|or-v1)-[\w-]{{32,}})",
    "pypi_token": r"pypi-AgE[\w-]{50,}",
    "sendgrid_key": r"SG\.[\w-]{22}\.[\w-]{43}",
    "shopify_token": "shp(?:at|ca|pa|ss)_[0-9a-f]{32}",
    "slack_token": r"(?:xox[abeprs]|xapp)-\d+-[A-Za-z0-9-]{10,}",
    "stripe_key": f"[rs]k_(?:live|test)_{_ALNUM}{{20,}}|whsec_{_ALNUM}{{32,}}",
    "vault_token": r"hv[bs]\.[\w-]{90,}",
}
# A token starts a word, which may follow an escape such as \n or %20.
_WORD_START = r"\b|\\[nrt]|%[0-9A-F]{2}"
# These have no prefix of their own, so each is a pair: the text that comes before it, and the secret.
_NAMED_TOKENS = {
    "aws_secret_key": (
        r"""(?i:secret[_ .-]?access[_ .-]?key|aws[_.-]?secret(?:[_.-]?key)?)[\s"'\\\]:=>,(]+""",
        f"{_BASE64}{{40,}}",
    ),
    "azure_key": ("(?:AccountKey|SharedAccessKey)=", f"{_BASE64}{{43,}}=+"),
    "telegram_token": (r"\d{8}:", r"AA[\w-]{33}"),
    "webhook": (r"hooks\.slack\.com/services/T\w+/B\w+/|discord(?:app)?\.com/api/webhooks/\d+/", r"[\w-]{20,}"),
}

_LABEL = "(?:[A-Z0-9 ]{0,20}PRIVATE KEY(?: BLOCK)?|PGP SECRET KEY BLOCK|OpenVPN Static key V1)"
# Code often holds a key without its header. These are the first bytes of the usual encodings, in base64.
_BARE_KEYS = (
    f"MII{_BASE64}{{3}}IBA(?:DANBgkqhkiG9w0BAQEFAAS|AK[BC]|AJBA)",  # RSA, in PKCS #8 and #1
    "MH[cQ]CAQEEI|MIGkAgEBBD|MIHcAgEBBEI",  # elliptic curves, in SEC 1
    f"MI[GH]{_BASE64}AgEAMB[AM]GByqGSM49|M[DE]{_BASE64}CAQAwE[Aw]YHKoZIzj0|MC4CAQAwBQYDK2V[uw]",  # and in PKCS #8
    "b3BlbnNzaC1rZXktdjE",  # OpenSSH
    # A whole PEM file, as Kubernetes stores it.
    "LS0tLS1CRUdJTiB(?:QUklWQVRF|SU0EgUFJJVkFURS|FQyBQUklWQVRF|PUEVOU1NIIFBSSVZBVEU)",
)
_KEY_START = rf"(-{{4,5}} ?BEGIN {_LABEL} ?-{{4,5}}|Private-Lines: \d{{1,3}})|{'|'.join(_BARE_KEYS)}"
_NEXT_MARK = re.compile(rf"-{{4,5}} ?(?:BEGIN|(END {_LABEL} ?-{{4,5}}))")
_KEY_LINE = rf"(?:{_BASE64}|\\/){{32,}}+=*+"  # JSON may escape a slash
# What stands between a key's lines in a file, a comment or a string: line ends, quotes and operators.
_GLUE = r"""(?:\\+[nr]|<br ?/?>|&#\w{2,3};|\bb(?=["'])|(?://|\+)(?=[\s"'])|[\s"'`,.\\#*]){1,200}+"""
_KEY_HEADERS = rf"(?:{_GLUE}(?:Proc-Type|DEK-Info|Version|Comment): [^\n\\]{{1,200}}+){{0,5}}"
_LAST_LINE = rf"(?:{_GLUE}{_BASE64}{{1,31}}+(?:=++|(?=\\n|[\"'`]|\r?\n|\Z)))?"
_KEY_BODY = re.compile(rf"{_KEY_HEADERS}(?:{_GLUE})?({_KEY_LINE}(?:(?<!=){_GLUE}{_KEY_LINE})*+)")
_KEY_END = re.compile(rf"(?<!=){_LAST_LINE}")

_IN_URL = r"""[^\s"'`<>\\/]"""
_URL_PASSWORD = rf""":\\?/\\?/[^\s"'`\\/:?#]*:{_IN_URL}+@|[?&;](?i:password|passwd|pwd)=[^\s"']"""
_IN_USER_INFO = re.compile(rf"""(:\\?/\\?/[^\s"'`\\/:?#]{{0,200}}:)({_IN_URL}{{1,300}})(?=@[\w\[$%{{<])""")
_URL = re.compile(r"""://[^\s"'`<>]++""")
_IN_QUERY = re.compile(r"(?i)([?&;](?:password|passwd|pwd)=)([^&;#)\\]++)")
# A variable, a field of a template, or a word that stands for a password in an example; or a port and what follows it.
_NO_PASSWORD = re.compile(
    r"(?i)\$[a-z_]+|.*(?:\{.*\}|[$%]\(.*\)).*|%[sv]|%[a-z_]+%|\[.*\]|[*x.…]+"
    r"|(?:your|my)?[_-]?(?:pass(?:word|wd)?|pwd?|token|redacted)\]?|\d+[?#,;)|].*"
)


def without_keys(text: str) -> str:
    """Replace each private key, with its header and footer. A header that no key follows is ordinary code."""
    pieces, done = [], 0
    for start in re.finditer(_KEY_START, text):
        if start.start() >= done and (end := _end_of_key(text, start)):
            pieces += [text[done : start.start()], KEY]
            done = end
    return "".join([*pieces, text[done:]])


def _end_of_key(text: str, start: re.Match[str]) -> int | None:
    has_header = bool(start[1])
    if has_header and start[1][0] == "-" and (mark := _NEXT_MARK.search(text, start.end())) and mark[1]:
        between = text[start.end() : mark.start()]
        # Whatever code joins the lines, they make up much of what stands between a key's header and its footer.
        if 3 * sum(map(len, re.findall(_KEY_LINE, between))) > len("".join(between.split())):
            return mark.end()
    if not (body := _KEY_BODY.match(text, start.end() if has_header else start.start())):
        return None
    # Only a key of several lines can have a short last one.
    last = _KEY_END.match(text, body.end()) if re.search(r"\s|\\n", body[1]) else None
    return (last or body).end()


def without_passwords(text: str) -> str:
    """Replace the password in each URL, whether it stands before the host or in the query."""

    def masked(found: re.Match[str]) -> str:
        return found[0] if _NO_PASSWORD.fullmatch(found[2]) else found[1] + PASSWORD

    return _IN_USER_INFO.sub(masked, _URL.sub(lambda url: _IN_QUERY.sub(masked, url[0]), text))


class Kind(NamedTuple):
    sign: str  # a pattern that every text with such a secret matches
    stand_in: str
    mask: Callable[[pa.Array], pa.Array]


def _for_each(function: Callable[[str], str]) -> Callable[[pa.Array], pa.Array]:
    return lambda texts: pa.array(map(function, texts.to_pylist()), texts.type, size=len(texts))


def _token(sign: str, before: str, secret: str) -> Kind:
    replace = partial(pc.replace_substring_regex, pattern=f"({before})(?:{secret})", replacement=rf"\1{TOKEN}")
    return Kind(sign, TOKEN, replace)


# In the order of masking. A key's lines may look like tokens, and a URL's password may be one.
KINDS = {
    "private_key": Kind(_KEY_START, KEY, _for_each(without_keys)),
    **{name: _token(f"(?:{before}){secret}", before, secret) for name, (before, secret) in _NAMED_TOKENS.items()},
    **{name: _token(secret.replace(r"\b", ""), _WORD_START, secret) for name, secret in _TOKENS.items()},
    "url_password": Kind(_URL_PASSWORD, PASSWORD, _for_each(without_passwords)),
}


def _masked(texts: pa.Array, kind: Kind) -> tuple[pa.Array, int]:
    """Return the texts without one kind of secret, and how many were replaced."""
    suspects = pc.match_substring_regex(texts, kind.sign)
    if not suspects.true_count:
        return texts, 0
    old = texts.filter(suspects)
    new = kind.mask(old)
    before, after = (pc.sum(pc.count_substring(each, kind.stand_in)).as_py() for each in (old, new))
    return pc.replace_with_mask(texts, suspects, new), after - before


class Secrets(Step):
    name = "secrets"
    rewrites = True
    fits_parts = True
    masks = True

    spare: Words = ()  # the kinds to leave as they are

    @field_validator("spare")
    @classmethod
    def _known(cls, kinds: tuple[str, ...]) -> tuple[str, ...]:
        for kind in kinds:
            if kind not in KINDS:
                hint = suggest(kind, KINDS) or f" The kinds are {listed(KINDS, len(KINDS))}."
                raise ValueError(f'"{kind}" is no kind of secret.{hint}')
        return kinds

    @property
    def only_rewrites(self) -> bool:
        return True

    def load(self, files: Mapping[str, str]) -> Judge:
        kinds = {name: kind for name, kind in KINDS.items() if name not in self.spare}
        any_sign = "|".join(kind.sign for kind in kinds.values())

        def judge(documents: pa.Table) -> Outcome:
            texts, counts = texts_of(documents), {}
            suspects = pc.match_substring_regex(texts, any_sign)
            own = texts.filter(suspects)
            for name, kind in kinds.items() if len(own) else ():
                own, counts[name] = _masked(own, kind)
            new = pc.replace_with_mask(texts, suspects, own) if any(counts.values()) else None
            return Outcome(text=new, counts=counts)

        return judge
