"""The `secrets` step, which masks private keys, tokens of known forms and passwords in URLs.

A secret is known by its form and never by its randomness alone, so hashes and other long strings stay. One pass of RE2
finds the few texts that may hold a secret, and only those are searched for each kind. So each sign must suit RE2.

To look for false alarms, the step was run on 41,356 files of source code (592 MB of Python, Go, JavaScript and C). It
masked 192 places. Two were repositories in URLs like `github://org:repo@sha`, and the others were test keys and
examples. No hash or identifier was masked. These findings are model-labelled.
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
_AWS_ID = "A[KS]IA[0-9A-Z]{16}"

# The tokens that their issuers mark with a prefix.
_TOKENS = {
    "age_key": "AGE-SECRET-KEY-1[0-9A-Z]{58}",
    "anthropic_key": r"sk-ant-[a-z]+\d\d-[\w-]{20,}",
    "aws_key_id": rf"{_AWS_ID}\b",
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
    "square_token": r"sq0(?:atp|csp)-[\w-]{22,}",
    "stripe_key": f"[rs]k_(?:live|test)_{_ALNUM}{{20,}}|whsec_{_ALNUM}{{32,}}",
    "twilio_key": r"SK[0-9a-f]{32}\b",
    "vault_token": r"hv[bs]\.[\w-]{90,}",
    "xai_key": f"xai-{_ALNUM}{{80,}}",
}
# A token starts a word, which may follow an escape such as \n or %20, or a terminal's color.
_WORD_START = r"\b|\\[nrt]|(?:%|\\x|\\u00)[0-9A-Fa-f]{2}|\[[\d;]+m"
_ASSIGNED = r"""[\s"'\\\]:=>,(]+"""
# These have no prefix of their own, so each is a pair: the text that comes before it, and the secret.
_NAMED_TOKENS = {
    "aws_session_token": (f"(?i:(?:session|security)[_-]?token){_ASSIGNED}", "[A-Za-z0-9+/%]{100,}=*"),
    "azure_key": ("(?:AccountKey|SharedAccessKey)=", f"{_BASE64}{{43,}}=+"),
    "telegram_token": (r"\d{8}:", r"AA[\w-]{33}"),
    "webhook": (r"hooks\.slack\.com/services/T\w+/B\w+/|discord(?:app)?\.com/api/webhooks/\d+/", r"[\w-]{20,}"),
}
_AWS_NAME = "(?i:secret[_ .-]?access[_ .-]?key|aws[_.-]?secret(?:[_.-]?key)?)"
_AWS_SIGN = f"{_AWS_NAME}|{_AWS_ID}"
_AWS_REACH = 200  # characters between a secret key and its name or its id
_AWS_SECRET = re.compile(rf"(?<![\w+/]){_BASE64}{{40,}}+")
_AFTER_AWS_NAME = re.compile(rf"{_AWS_NAME}{_ASSIGNED}\Z")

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
_IN_KEY = rf"(?:{_BASE64}|\\/|%2[BF])"  # JSON may escape a slash, and a URL a plus too
_KEY_LINE = rf"{_IN_KEY}{{32,}}+=*+"
# What stands between a key's lines in a file, a comment or a string: line ends, quotes and operators.
_GLUE = r"""(?:\\+[nr]|%0[AD]|<br ?/?>|&#\w{2,3};|\bb(?=["'])|(?://|\+)(?=[\s"'])|[\s"'`,.\\#*>]){1,200}+"""
_KEY_HEADERS = rf"(?:{_GLUE}(?:Proc-Type|DEK-Info|Version|Comment): [^\n\\]{{1,200}}+){{0,5}}"
_LAST_LINE = rf"(?:{_GLUE}{_IN_KEY}{{1,31}}+(?:=++|(?=%3D|%0A|\\n|[\"'`]|\r?\n|\Z)))?"
_KEY_BODY = re.compile(rf"{_KEY_HEADERS}(?:{_GLUE})?({_KEY_LINE}(?:(?<!=){_GLUE}{_KEY_LINE})*+)")
_KEY_END = re.compile(rf"(?<!=){_LAST_LINE}")
# The next line's start, where other text stands around each line of a key, as in a log or in calls of `append`.
_TO_NEXT_LINE = rf"[^\n]{{0,40}}+\n[^\n]{{0,200}}?(?<!{_BASE64})(?![0-9a-f]{{32}}|{'|'.join(_BARE_KEYS)})"
_WIDEST_LINE = 128

_USER = r""":\\?/\\?/[^\s"'`\\/:?#\[]"""
_IN_URL = r"""[^\s"'`<>\\/]"""
_GO_HOST = r"@(?:tcp|unix)\("  # Go's address of a MySQL server has no scheme
_URL_PASSWORD = rf"""{_USER}*:(?:{_IN_URL}|/)+@|{_GO_HOST}|[?&;](?i:password|passwd|pwd)=[^\s"']"""
# People paste passwords in base64 without escaping their slashes. Such a one must not be a port and a path.
_WITH_SLASH = rf"(?!(?i:\d*|port)/){_BASE64}{{1,300}}+(?<!/)=*"
_IN_USER_INFO = re.compile(rf"""({_USER}{{0,200}}:)({_IN_URL}{{1,300}}|{_WITH_SLASH})(?=@(?!sha\d+:)[\w\[$%{{</"'])""")
_BEFORE_GO_HOST = re.compile(rf"""((?<![^\s"'`=])[\w%-]{{1,200}}:)({_IN_URL}{{1,300}})(?={_GO_HOST})""")
_URL = re.compile(r"""://[^\s"'`<>]++""")
_IN_QUERY = re.compile(r"(?i)([?&;](?:password|passwd|pwd)=)([^&;#)\\]++)")
# A variable, a field of a template, or a word that stands for a password in an example; or a port and what follows it.
_NO_PASSWORD = re.compile(
    r"(?i)\$(?:[a-z_]+|(?-i:[A-Z_][A-Z\d_]*)|\d|env:\w+)|[^{]*\{.*\}.*|(?>.*?[$%]\().*\).*|%[sv]|%[a-z_]\w{2,}%|[\[(].*[\])][*+]?"
    r"|[*x.…]+|(?:your|my)?[_-]?(?:pass(?:word|wd)?|pwd?|token|redacted)\]?|(?:\d+|port)[?#,;)|].*"
)


def _is_encoded(run: str) -> bool:
    """Tell base64 from a long name, a path or a rule of slashes. Those have few capitals and digits."""
    return len(run.strip("/")) >= 64 or 4 * len(re.findall(r"[A-Z\d]", run)) > len(run)


def without_aws_secrets(text: str) -> str:
    """Replace each secret key that follows its name, or that stands near its name or a key's id."""

    def masked(found: re.Match[str]) -> str:
        start, end = found.span()
        before, after = text[max(start - _AWS_REACH, 0) : start], text[end : end + _AWS_REACH]
        has_form = len(found[0]) == 40 and re.search("[g-zG-Z]", found[0]) and not re.match("[_=]", after)  # no hash
        is_secret = re.search(_AWS_SIGN, f"{before} {after}") if has_form else _AFTER_AWS_NAME.search(before)
        return TOKEN if is_secret and _is_encoded(found[0]) else found[0]

    return _AWS_SECRET.sub(masked, text)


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
        if 3 * sum(map(len, filter(_is_encoded, re.findall(_KEY_LINE, between)))) > len("".join(between.split())):
            return mark.end()
    body = _KEY_BODY.match(text, start.end() if has_header else start.start())
    if not body or (has_header and not _is_encoded(body[1])):
        return None
    if not re.search(r"\s|\\n|%0A", body[1]):
        return _end_of_lines(text, body.end(), width=len(body[1]))
    return (_KEY_END.match(text, body.end()) or body).end()


def _end_of_lines(text: str, end: int, width: int) -> int:
    """Return the end of a key whose first line ends at `end`. The others are as wide, except for a shorter last one."""
    if width > _WIDEST_LINE or text[end - 1] == "=":
        return end
    next_line, gap = re.compile(rf"({_TO_NEXT_LINE})[A-Za-z0-9+/=]{{{width}}}(?!{_BASE64})"), ""
    while line := next_line.match(text, end):
        end, gap = line.end(), line[1]
    # The last line stands as the others do, though a time or a line's number before it may differ.
    alike = re.sub(r"\d+", r"\\d+", re.escape(gap))
    last = re.compile(rf"{alike}{_BASE64}{{1,{width}}}+=*").match(text, end) if gap and text[end - 1] != "=" else None
    return last.end() if last else end


def without_passwords(text: str) -> str:
    """Replace the password in each URL, whether it stands before the host or in the query."""

    def masked(found: re.Match[str]) -> str:
        return found[0] if _NO_PASSWORD.fullmatch(found[2]) else found[1] + PASSWORD

    text = _URL.sub(lambda url: _IN_QUERY.sub(masked, url[0]), text)
    text = _IN_USER_INFO.sub(masked, text)
    return _BEFORE_GO_HOST.sub(masked, text) if re.search(_GO_HOST, text) else text


class Kind(NamedTuple):
    sign: str  # a pattern that every text with such a secret matches
    stand_in: str
    mask: Callable[[pa.Array], pa.Array]


def _for_each(function: Callable[[str], str]) -> Callable[[pa.Array], pa.Array]:
    return lambda texts: pa.array(map(function, texts.to_pylist()), texts.type, size=len(texts))


def _token(sign: str, before: str, secret: str) -> Kind:
    replace = partial(pc.replace_substring_regex, pattern=f"({before})(?:{secret})", replacement=rf"\1{TOKEN}")
    return Kind(sign, TOKEN, replace)


# In the order of masking. A key's lines may look like tokens, and a URL's password may be one. An AWS secret key is
# found by its id.
KINDS = {
    "private_key": Kind(_KEY_START, KEY, _for_each(without_keys)),
    "aws_secret_key": Kind(_AWS_SIGN, TOKEN, _for_each(without_aws_secrets)),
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
    """Masks private keys, API tokens and passwords in URLs.

    Hashes, certificates, public keys and placeholders such as `${PASSWORD}` stay. The step can't tell an example from a
    live secret, and masks both. It misses keys that are written as JWK, XML or hex.
    """

    name = "secrets"
    rewrites = True
    fits_parts = True
    masks = True

    spare: Words = ()
    """The kinds of secret to leave unmasked, such as `[jwt]`."""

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
