"""`secrets` masks keys, tokens and passwords wherever code holds them, and leaves what only looks like one."""

import ast
import base64
import hashlib
import json
import random
import string
import urllib.parse
from functools import cache

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from cryptography.hazmat.primitives import serialization as forms
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from beam_tok.curation.steps.secrets import KINDS, Secrets
from beam_tok.errors import ConfigError
from beam_tok.pipeline.steps import steps_named
from tests.support import write_jsonl

ALNUM, HEX, UPPER = string.ascii_letters + string.digits, "0123456789abcdef", string.ascii_uppercase + "234567"


def drawn(count, characters=ALNUM):
    """Secrets are drawn here, so that the repository holds nothing that a scanner would report."""
    return "".join(random.Random(count).choices(characters, k=count))


def masked(*texts, **settings):
    outcome = Secrets(**settings).load({})(pa.table({"text": pa.array(texts, pa.large_string())}))
    new = list(texts) if outcome.text is None else outcome.text.to_pylist()
    return new, {kind: number for kind, number in outcome.counts.items() if number}


@cache
def keys():
    pairs = [
        rsa.generate_private_key(65537, 1024),
        *(ec.generate_private_key(curve()) for curve in (ec.SECP256R1, ec.SECP384R1, ec.SECP521R1)),
        ed25519.Ed25519PrivateKey.generate(),
    ]
    layouts = forms.PrivateFormat
    return [
        pair.private_bytes(forms.Encoding.PEM, layout, forms.NoEncryption()).decode()
        for pair in pairs
        for layout in (layouts.PKCS8, layouts.OpenSSH, layouts.TraditionalOpenSSL)
        if not (layout is layouts.TraditionalOpenSSL and isinstance(pair, ed25519.Ed25519PrivateKey))
    ], pairs[0]


def body_of(key):
    return key.splitlines()[1:-1]


HOLDERS = {
    "file": lambda key: key,
    "crlf": lambda key: key.replace("\n", "\r\n"),
    "json": lambda key: json.dumps({"private_key": key, "id": 1}).replace("/", "\\/"),
    "json in json": lambda key: json.dumps(json.dumps({"key": key})),
    "yaml": lambda key: "key: |\n" + "".join(f"    {line}\n" for line in key.splitlines()),
    "comment": lambda key: "".join(f"// {line}\n" for line in key.splitlines()),
    "joined strings": lambda key: "key = (" + " +\n  ".join(f'"{line}\\n"' for line in key.splitlines()) + ")",
    "appended": lambda key: "".join(f'builder.append("{line}");\n' for line in key.splitlines()),
    "one line": lambda key: key.replace("\n", " "),
    "no footer": lambda key: key[: key.index("-----END")],
    "no header": lambda key: "String key = " + " +\n".join(f'"{line}"' for line in body_of(key)) + ";",
    "no header, appended": lambda key: "".join(f'key.append("{line}");\n' for line in body_of(key)),
    "quoted, no footer": lambda key: "".join(f"> {line}\n" for line in key.splitlines()[:-1]),
    "no header, one line": lambda key: f'key = "{"".join(body_of(key))}"',
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_private_key_goes_whole_however_code_holds_it(holder):
    for key in keys()[0]:
        (new,), counts = masked(f"before = 1\n{HOLDERS[holder](key)}\nafter = 2\n")
        assert counts == {"private_key": 1}
        assert new.startswith("before = 1\n") and new.endswith("\nafter = 2\n") and "PRIVATE KEY-" not in new
        assert not [line for line in body_of(key) if len(line) > 8 and line[:8] in new]


def test_encrypted_keys_and_keys_in_base64_go_too():
    layouts, encryption = forms.PrivateFormat, forms.BestAvailableEncryption(b"x")
    locked = [
        keys()[1].private_bytes(forms.Encoding.PEM, layout, encryption).decode()
        for layout in (layouts.PKCS8, layouts.TraditionalOpenSSL)
    ]
    assert masked(*locked, locked[1][:400])[0] == ["<PRIVATE_KEY>\n", "<PRIVATE_KEY>\n", "<PRIVATE_KEY>"]
    encoded = [f"tls.key: {base64.b64encode(key.encode()).decode()}\ntype: tls" for key in keys()[0]]
    assert set(masked(*encoded)[0]) == {"tls.key: <PRIVATE_KEY>\ntype: tls"}


def test_a_key_in_a_log_or_a_url_goes_whole():
    key = keys()[0][0]
    prefix = "INFO " + "com.example.auth " * 9
    log = "".join(f"12:00:{number} {prefix}{line}\n" for number, line in enumerate(key.splitlines()))
    new, counts = masked(log, urllib.parse.quote(key))
    assert counts == {"private_key": 2}
    assert not [line for line in body_of(key) if line[:6] in urllib.parse.unquote("".join(new))]


def test_the_line_after_a_key_of_one_line_stays():
    key = body_of(keys()[0][-2])[0]
    rest = f'";\nsum = "{hashlib.sha256().hexdigest()}";'
    assert masked(f'a = "{key}";\nb = "{key}{rest}')[0] == [f'a = "<PRIVATE_KEY>";\nb = "<PRIVATE_KEY>{rest}']


def test_code_with_a_masked_key_still_parses():
    key = keys()[0][0]
    (code, record), _ = masked(HOLDERS["joined strings"](key), json.dumps({"key": key}))
    assert ast.literal_eval(ast.parse(code).body[0].value) == json.loads(record)["key"] == "<PRIVATE_KEY>\n"


TOKENS = {
    "age_key": ("", "AGE-SECRET-KEY-1" + drawn(58, UPPER)),
    "anthropic_key": ("", "sk-ant-api03-" + drawn(95)),
    "aws_key_id": ("", "AKIA" + drawn(16, UPPER)),
    "aws_secret_key": ("AWS_SECRET_ACCESS_KEY=", drawn(38) + "/+"),
    "aws_session_token": ("aws_session_token = ", drawn(300) + "=="),
    "azure_key": ("AccountName=a;AccountKey=", drawn(86) + "=="),
    "databricks_token": ("", "dapi" + drawn(32, HEX)),
    "digitalocean_token": ("", "dop_v1_" + drawn(64, HEX)),
    "docker_token": ("", "dckr_pat_" + drawn(27)),
    "github_token": ("", "ghp_" + drawn(36)),
    "gitlab_token": ("", "glpat-" + drawn(20)),
    "google_key": ("", "AIza" + drawn(34) + "-"),
    "groq_key": ("", "gsk_" + drawn(52)),
    "huggingface_token": ("", "hf_" + drawn(34)),
    "jwt": ("Bearer ", f"eyJ{drawn(33)}.eyJ{drawn(70)}.{drawn(43)}"),
    "npm_token": ("", "npm_" + drawn(36)),
    "openai_key": ("", "sk-proj-" + drawn(150, ALNUM + "_-")),
    "pypi_token": ("", "pypi-AgE" + drawn(150)),
    "sendgrid_key": ("", f"SG.{drawn(22)}.{drawn(43)}"),
    "shopify_token": ("", "shpat_" + drawn(32, HEX)),
    "slack_token": ("", f"xoxb-{drawn(12, string.digits)}-{drawn(13, string.digits)}-{drawn(24)}"),
    "square_token": ("", "sq0atp-" + drawn(22)),
    "stripe_key": ("", "sk_live_" + drawn(24)),
    "telegram_token": ("bot123456789:", "AA" + drawn(33)),
    "twilio_key": ("", "SK" + drawn(32, HEX)),
    "vault_token": ("", "hvs." + drawn(95)),
    "webhook": ("https://hooks.slack.com/services/T0123/B0456/", drawn(24)),
    "xai_key": ("", "xai-" + drawn(80)),
}


def test_each_kind_of_token_is_masked_and_counted():
    assert {*TOKENS, "private_key", "url_password"} == set(KINDS)
    frames = ["{}", 'token = "{}"', "密钥是{}。", '"a\\n{}\\n"', "?key={}&b=1", "a%20{} \x1b[1;32m{}"]
    texts = [frame.replace("{}", before + token) for before, token in TOKENS.values() for frame in frames]
    new, counts = masked(*texts)
    assert new == [frame.replace("{}", before + "<TOKEN>") for before, _ in TOKENS.values() for frame in frames]
    assert counts == dict.fromkeys(TOKENS, len(frames) + 1)
    assert masked(*new) == (new, {})


@pytest.mark.parametrize(
    "code",
    [
        'new BasicAWSCredentials("{id}", "{secret}");',
        "Access key ID,Secret access key\n{id},{secret}\n",
        "secret: {secret}\nkey: {id}\ncommit: " + hashlib.sha1().hexdigest(),
        "s3://{id}:{secret}@bucket/a",
        'AWS_SECRET_ACCESS_KEY: str = "{secret}"',
        "- name: AWS_SECRET_ACCESS_KEY\n  value: {secret}",
        "{id}\nimport com/amazonaws/services/s3/AmazonS3Client",
    ],
)
def test_an_aws_secret_key_goes_near_its_id_or_its_name(code):
    text = code.format(id=TOKENS["aws_key_id"][1], secret=TOKENS["aws_secret_key"][1])
    assert masked(text)[0] == [code.format(id="<TOKEN>", secret="<TOKEN>")]


@pytest.mark.parametrize(
    "url",
    [
        "postgres://app:{}@db.internal:5432/main",
        "redis://:{}@10.0.0.1",
        "https://ann@firm.com:{}@host/path?a=b@c",
        '"https:\\/\\/ann:{}@host"',
        "mongodb+srv://{user}:{}@{host}/db",
        "postgres://app:{}@/main?host=/run/db",
        '"amqp://app:{}@" + host',
    ],
)
def test_a_password_in_a_url_goes_and_the_rest_stays(url):
    passwords = ["hunter2", "p@ss:w0rd", "a%2Fb", "12345", "k#9$x!q?", "$3cret", "a{b", "Zk3/9+aQ=="]
    assert masked(*(url.replace("{}", each) for each in passwords)) == (
        [url.replace("{}", "<PASSWORD>")] * len(passwords),
        {"url_password": len(passwords)},
    )


@pytest.mark.parametrize("url", ["jdbc:mysql://db/main?user=app&password={}&ssl=true", '"app:{}@tcp(db:3306)/main"'])
def test_a_password_in_a_query_or_an_address_for_go_goes(url):
    assert masked(url.format("hunter2")) == ([url.format("<PASSWORD>")], {"url_password": 1})


def test_hashes_and_ordinary_code_stay():
    public = keys()[1].public_key().public_bytes(forms.Encoding.PEM, forms.PublicFormat.SubjectPublicKeyInfo).decode()
    header, footer = "-----BEGIN RSA PRIVATE KEY-----", "-----END RSA PRIVATE KEY-----"
    texts = [
        *(f'secret = "{hashlib.new(name).hexdigest()}"' for name in ("md5", "sha1", "sha256", "sha512")),
        f'"integrity": "sha512-{base64.b64encode(hashlib.sha512().digest()).decode()}"',
        base64.b64encode(random.Random(0).randbytes(300_000)).decode(),
        public,
        f'START = "{header}"\nEND = "{footer}"\n',
        f'if text.startswith("{header}"):\n    return parse(text)\nraise ValueError("{footer} is missing")\n',
        f'pem = "{header}\\n" + body + "\\n{footer}"',
        f'pem = "{header}\\n" + base64EncodedPrivateKeyWithLineBreaks + "\\n{footer}"',
        f'START = "{header}"\n{"/" * 80}\nint x;',
        "secretAccessKey: defaultCredentialsProviderChainSecretAccessKey,",
        f"uses: docker://alpine:3.8@sha256:{hashlib.sha256().hexdigest()}",
        "https://ci:$CI_TOKEN_2@host https://ci:$1@host http://host:port/users/ann@firm.com http://host:80/a@b",
        f"{header}\n...\n{footer}\n{public}",
        f"task-{drawn(40)} sk-fading-circle-delay-for-the-twelfth-child hf_tcp_analysis_duplicate_ack_frame_number",
        *(f"https://user:{each}@host" for each in ("${PW}", "{pw}", "$PW", "%s", "%(pw)s", "****", "password")),
        "http://localhost:5173/@vite/client http://host:80?to=ann@firm.com ssh://git@host:22/a mailto:ann@firm.com",
        'url = "http://host/login?password=" + password',
        "ok = check(a)&&password==typed",
    ]
    assert masked(*texts) == (texts, {})


def test_a_kind_can_be_spared_and_a_misspelled_one_is_an_error():
    jwt, github = TOKENS["jwt"][1], TOKENS["github_token"][1]
    assert masked(f"{jwt} {github}", spare="jwt") == ([f"{jwt} <TOKEN>"], {"github_token": 1})
    with pytest.raises(ConfigError, match='Did you mean "url_password"'):
        steps_named("secrets", {"spare": ["url_passwords"]})


def test_no_secret_reaches_saved_or_dropped_documents(run, tmp_path):
    token = TOKENS["github_token"][1]
    source = write_jsonl(tmp_path / "in.jsonl", [{"text": token}, {"text": f"The token is {token}, keep it safe."}])
    settings = {"filter": {"min_chars": 50}, "save_documents": "only", "save_dropped": True}
    output = run(source, curate=["secrets"], **settings).path
    assert pq.read_table(output / "documents")["text"].to_pylist() == ["The token is <TOKEN>, keep it safe."]
    assert pq.read_table(output / "dropped")["text"].to_pylist() == ["<TOKEN>"]
