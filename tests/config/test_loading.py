"""Configs as people type them."""

import functools
from pathlib import Path

import pytest

from beam_tok.config import load_config
from beam_tok.config.credentials import separate_access
from beam_tok.config.values import Condition
from beam_tok.errors import ConfigError
from tests.sources.reading import put
from tests.support import cli


def value_of(override):
    key = override.partition("=")[0]
    config = load_config({"sources": ["data"]}, overrides=[override])
    return functools.reduce(
        lambda at, part: at[int(part)] if part == "0" else getattr(at, part), key.split("."), config
    )


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("mix.tokens=1e9", 10**9),
        ("mix.tokens=10B", 10**10),
        ("mix.tokens=1.5 t", 15 * 10**11),
        ("mix.tokens=1_000_000", 10**6),
        ("mix.tokens=1,000,000", 10**6),
        ("block_size=64MB", 64 * 10**6),
        ("block_size=1.5 GiB", 3 * 2**29),
        ("seed=010", 10),
        ("validation.fraction=0.1%", 0.001),
        ("validation.fraction=1e-3", 0.001),
        ("filter.languages=[en, no]", ("en", "no")),
        ("filter.languages=en, de", ("en", "de")),
        ("shuffle=yes", True),
        ("save_documents=Off", False),
        ("pack.strategy=Best-Fit", "best_fit"),
        ("pack.seq_len=", 2048),
        ("tokenizer.eos=[SEP]", "[SEP]"),
        ("tokenizer.eos=<|endoftext|>", "<|endoftext|>"),
        ("tokenizer.eos=2", 2),
        ("tokenizer.bos=None", "none"),
        ("sources.0.name=2024", "2024"),
        ("sources.0.path=2024-01-02", ("2024-01-02",)),
        ("sources.0.extensions=['*.JSONL', gz]", (".gz", ".jsonl")),
        ("sources.0.encoding=UTF-8-SIG", "utf-8"),
        ("sources.0.delimiter=\\t", "\t"),
        ("sources.0.delimiter=tab", "\t"),
    ],
)
def test_values_as_typed(override, expected):
    assert value_of(override) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("score>=3", ("score", ">=", (3.0,))),
        (" meta.lang not in [en, no] ", ("meta.lang", "not in", ("en", "no"))),
        ("words >= 1k", ("words", ">=", (1000,))),
        ("words < 2.5 M", ("words", "<", (2_500_000,))),
        ("words > 1,500", ("words", ">", (1500,))),
        ("words in [1_000, 2B,7]", ("words", "in", (1000, 2 * 10**9, 7))),
        ("status in [200,301]", ("status", "in", (200, 301))),
        ("share <= 7%", ("share", "<=", (0.07,))),
        ("change > -.5%", ("change", ">", (-0.005,))),
        ("size < 1.5KiB", ("size", "<", (1536,))),
        ("p > 1e-100", ("p", ">", (1e-100,))),
        ("model == '7b'", ("model", "==", ("7b",))),
        ("host == 10.0.0.1", ("host", "==", ("10.0.0.1",))),
        ("date >= 2024-01-02", ("date", ">=", ("2024-01-02",))),
        ("dump >= CC-MAIN-2023", ("dump", ">=", ("CC-MAIN-2023",))),
        ("code = '007'", ("code", "==", ("007",))),
        ("is ok != True", ("is ok", "!=", (True,))),
    ],
)
def test_conditions(text, expected):
    [condition] = map(Condition.parse, load_config({"filter": {"where": text}}).filter.where)
    assert (condition.column, condition.operator, condition.values) == expected


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("pack.seq_length=8", 'Unknown setting "pack.seq_length". Did you mean "seq_len"?'),
        ("seq_len=8", 'Did you mean "pack.seq_len"?'),
        ("sources.0.txt_field=a", 'Did you mean "text_field"?'),
        ("sources.web.limit=1", 'sources has no item "web"'),
        ("pack.seq_len=2k", "write a whole number, such as 2048"),
        ("pack.seq_len=true", "write a whole number"),
        ("mix.tokens=1,5B", "write a whole number"),
        ("sources.0.sample=10", "sources.0.sample is 10; set it to 1 or less"),
        ("sources.0.revision=12e4", "put it in quotes"),
        ("sources.0.name=../up", "shards are named after it"),
        ("sources.0.encoding=rot13", "name an encoding"),
        ("sources.0.delimiter=ab", "one character"),
        ("sources.0.extensions=[{a: b}]", "sources.0.extensions"),
        ("sources.0.path=*.jsonl", "Put a value that starts with * in quotes"),
        ("sources.0.dataset=a/b", "both path and dataset"),
        ("sources=[{name: a, path: x}, {name: A, path: y}]", 'two sources are named "a"'),
        ("pack=2048", "it must hold keys and values"),
        ("pack.strategy=fit", "'concat', 'best_fit', 'tight' or 'none'"),
        ("filter.where=a > 1,5", "write a number"),
        ("filter.where=a > 1kk", "write a number"),
        ("filter.where=a > $5", "write a number"),
        ("filter.where=a in [1,000, 2,000]", "write 1,000 as 1000"),
        ("output=${NOT_SET_ANYWHERE}/a", "output uses the environment variable NOT_SET_ANYWHERE, which is not set"),
        ("sources.0.path=${A:-b}", 'sources.0.path has a "${" that starts no variable'),
        ("sources=[${A}/b]", "put a path with ${NAME} in quotes"),
        ("filter.where=a > 1 and b < 2", "one comparison in each item"),
        pytest.param("filter.where='" + " " * 9000 + "'", "write a column", id="a blank condition"),
        ("shuffle", "--set takes KEY=VALUE"),
    ],
)
def test_a_wrong_value_is_named_with_its_fix(override, message):
    with pytest.raises(ConfigError) as caught:
        value_of(override)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    "key",
    "block_size max_record_size pack.seq_len mix.tokens tokenizer.max_tokens tokenizer.train.vocab_size "
    "sources.0.limit sources.0.block_size filter.max_chars validation.tokens".split(),
)
def test_a_size_below_one_is_refused(key):
    for value in (0, -1):
        with pytest.raises(ConfigError, match=f"{key} is {value}; set it to 1 or more"):
            value_of(f"{key}={value}")


def test_a_file_from_windows_and_flags_over_it(tmp_path):
    text = (
        "\ufeffoutput: café\r\ntokenizer: a\r\nsources:\r\n- {name: web, path: x, limit: 5}\r\npack: {seq_len: 8}\r\n"
    )
    file = put(tmp_path / "a.yaml", text)
    assert load_config(file).output == "café"
    config = load_config(file, input=["y", "z"], seq_len="16", overrides=["tokenizer.eos=e", "sources.web.sample=5%"])
    (source,) = config.sources
    assert (source.name, source.path, source.limit, source.sample) == ("web", ("y", "z"), 5, 0.05)
    assert (config.pack.seq_len, config.tokenizer.path, config.tokenizer.eos) == (16, "a", "e")


def with_paths(root):
    source = {"name": "a", "path": f"{root}/a", "path_list": f"{root}/list", "exclude": [f"{root}/b"]}
    steps = [
        {"blocklist": {"domains": f"{root}/domains"}},
        {"fasttext": {"model": f"{root}/model", "label": "${ROOT}"}},
        {"decontaminate": {"against": [{"name": "b", "path": [f"{root}/b"], "template": "${ROOT}"}]}},
        {"own.Step": {"lists": [f"{root}/c"], "pattern": "${ROOT} and/or more"}},
    ]
    return {
        "output": Path(f"{root}/out"),
        "cache": root,
        "tokenizer": {"path": f"{root}/t.model", "train": True, "chat_template": f"{root}/t.jinja"},
        "sources": [
            source | {"curate": steps, "prompt": "Costs ${ROOT}/day", "completion": "{a}"},
            f"{root}/*.txt",
            {"dataset": f"{root}/set", "data_files": {"train": f"{root}/d"}},
        ],
        "curate": steps,
        "filter": {"custom": {"path": "own.keeps", "args": {"file": f"{root}/e"}}},
    }


def test_variables_are_expanded_in_paths_and_nowhere_else(monkeypatch):
    monkeypatch.setenv("ROOT", "/my data")
    assert load_config(with_paths("${ROOT}")) == load_config(with_paths("/my data"))
    jinja = "${{ price }} ${ROOT}"
    assert load_config({"tokenizer": {"chat_template": jinja}}).tokenizer.chat_template == jinja
    config = load_config(input="${ROOT}/a", output="$ROOT/${ROOT}", tokenizer="${ROOT}")
    assert (config.sources[0].path, config.output) == (("/my data/a",), "$ROOT//my data")
    assert config.tokenizer.path == "/my data"


def test_a_path_is_expanded_only_once(monkeypatch):
    monkeypatch.setenv("ROOT", "${OTHER}")
    config = load_config(with_paths("/$${A}$$${B}/${ROOT}"))
    assert config.cache == "/${A}$${B}/${OTHER}"
    assert load_config(config) == config
    assert load_config(config, output="${ROOT}").output == "${OTHER}"


def test_giving_the_default_encoding_is_a_change():
    """It overrides an HTML file's own charset."""
    unset, given = (load_config({"sources": {"path": "a", "encoding": name}}) for name in (None, "utf-8"))
    assert unset.sources[0].encoding == "utf-8" and unset.model_dump() != given.model_dump()


def test_an_empty_variable_does_not_make_a_path_start_at_the_root(monkeypatch):
    monkeypatch.setenv("ROOT", "")
    with pytest.raises(ConfigError, match="ROOT, which is empty"):
        load_config(output="${ROOT}/out")


def test_a_secret_variable_may_stand_only_where_it_is_hidden(monkeypatch):
    monkeypatch.setenv("DATA_TOKEN", "HUSH")
    config = load_config(input=["https://me:${DATA_TOKEN}@a.test/a", "https://a.test/b?sig=${DATA_TOKEN}"], output="o")
    assert "HUSH" in repr(config) and "HUSH" not in repr(separate_access(config))
    with pytest.raises(ConfigError, match="would show the secret DATA_TOKEN") as caught:
        load_config(input="https://a.test/${DATA_TOKEN}/a")
    assert "HUSH" not in str(caught.value)


def test_path_objects_stand_wherever_a_path_does():
    config = load_config({"sources": [Path("a")], "tokenizer": Path("b"), "output": Path("c")})
    assert (config.sources[0].path, config.tokenizer.path, config.output) == (("a",), "b", "c")


ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(25))
BROKEN_FILES = {
    'line 3 is not valid YAML: the key "seed" is repeated from line 1': "seed: 1\noutput: a\nseed: 2\n",
    "Indent with spaces": "pack:\n\tseq_len: 8\n",
    "no-break spaces": "seed:\xa01\noutput: a\n",
    "Save it as UTF-8": "seed: 1".encode("utf-16"),
    "Data goes after --input": "just some text",
    "is over 4 MB": "a: b\n" * 10**6,
    "nests more than 32 levels": "[" * 10**5,
    "nests more than 32 levels deep. Flatten": "- " * 10**4,
    "Use fewer aliases": ALIAS_BOMB,
    "nests more than 32 levels deep, or": "a: &a [*a]",
    "could not determine a constructor": "seed: !!python/object/apply:os.getpid []",
}


@pytest.mark.parametrize("message", BROKEN_FILES)
def test_a_broken_file_is_named_and_exits_with_status_2(tmp_path, message):
    result = cli("plan", put(tmp_path / "a.yaml", BROKEN_FILES[message]))
    assert (result.status, "a.yaml" in result.err, message in result.err) == (2, True, True), result.err
