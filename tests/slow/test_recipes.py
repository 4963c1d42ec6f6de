"""Each recipe in `configs/` runs as it is, on a little local data laid out like the real corpus."""

import gzip
import io
import json
import random
from pathlib import Path

import fasttext
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

import beam_tok
from tests.curation import rule_texts
from tests.services.hub import TOKEN, hub_server
from tests.sources.crawls import crawl
from tests.support import TOKENIZERS, reference_ids, tokenizer_folder

CONFIGS = Path(__file__).parents[2] / "configs"

SUBJECTS = ["The committee", "Our neighbour", "A young engineer", "The village teacher", "Every visitor", "My brother"]
ACTIONS = ["walked through", "wrote a long letter about", "would like to understand", "has always admired", "measured"]
OBJECTS = ["the old harbour", "the weather in the mountains", "their new library", "the history of the railway"]
ENDINGS = ["before breakfast", "with great care", "while the others were sleeping", "although nobody had asked for it"]
GERMAN = "Der Ausschuss hat gestern lange über die Zukunft der alten Bibliothek gesprochen und nichts beschlossen. " * 4


@pytest.fixture(scope="module")
def tokenizers():
    return {TOKENIZERS[name]: str(tokenizer_folder(name)) for name in ("gpt2", "bert", "smollm2")}


@pytest.fixture
def hub(tokenizers, tmp_path):
    """Asks for `tokenizers` so that they are downloaded before the stand-in replaces the Hub."""
    with hub_server(tmp_path / "hub") as server:
        yield server


@pytest.fixture
def run_recipe(tokenizers, hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(name, *overrides):
        recipe = CONFIGS / f"{name}.yaml"
        tokenizer = yaml.safe_load(recipe.read_text())["tokenizer"].get("path")
        tokenizer = {"EleutherAI/gpt-neox-20b": TOKENIZERS["gpt2"]}.get(tokenizer, tokenizer)  # of the same kind
        local = [f"tokenizer.path={json.dumps(tokenizers[tokenizer])}"] if tokenizer else []
        return beam_tok.run(str(recipe), overrides=["output=out", *local, *overrides], workers=1)

    return run


def prose(seed, sentences=6):
    choose = random.Random(seed).choice
    return " ".join(" ".join(map(choose, (SUBJECTS, ACTIONS, OBJECTS, ENDINGS))) + "." for _ in range(sentences))


def code(seed):
    functions = (f"def scale_{seed}_{n}(values):\n    return [v * {n} for v in values]\n" for n in range(6))
    return "\n".join([*functions, 'DATABASE = "postgres://app:hunter2@localhost/main"'])


def masks_passwords(source):
    return any(step.counts.get("url_password") for step in source.steps)


def parquet(records):
    buffer = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(records), buffer, row_group_size=100)
    return buffer.getvalue()


def jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def card(subsets):
    configs = [
        {"config_name": name, "data_files": [{"split": split, "path": path} for split, path in splits.items()]}
        for name, splits in subsets.items()
    ]
    return f"---\n{yaml.safe_dump({'configs': configs})}---\n"


def save(path, data):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(data)


def written_rows():
    return [row for shard in sorted(Path("out/train").glob("*.parquet")) for row in pq.read_table(shard).to_pylist()]


def written_ids():
    return {document for row in written_rows() for document in row["doc_ids"]}


def test_fineweb_gives_bert_rows_and_loses_no_token(hub, run_recipe):
    pages = [{"text": prose(n, 2 if n else 100), "id": f"<urn:uuid:{n}>", "language": "en"} for n in range(1100)]
    files = {
        "README.md": card({"default": {"train": "data/*/*"}, "sample-100BT": {"train": "sample/100BT/*"}}),
        "data/CC-MAIN-2013-20/000_00000.parquet": b"not in the sample",
        "sample/100BT/000_00000.parquet": parquet(pages),
    }
    hub.push("HuggingFaceFW/fineweb", files)
    manifest = run_recipe("fineweb_bert")
    rows = [row["input_ids"] for row in written_rows()]
    assert manifest.totals.documents_written == len(rows) == 1100 + manifest.totals.documents_repeated > 1100
    assert [id for ids in rows for id in ids[1:-1]] == [
        id for page in pages for id in reference_ids(page["text"], "bert")
    ]
    assert written_ids() == {page["id"] for page in pages}
    assert max(map(len, rows)) == 512
    assert {(ids[0], ids[-1]) for ids in rows} == {(101, 102)}


def test_fineweb_cleans_a_crawl(hub, run_recipe):
    question = "A baker sells twelve rolls each morning and nine each evening, so how many does she sell in a week?"
    subsets = {name: {split: f"{name}/{split}-*" for split in ("train", "test")} for name in ("main", "socratic")}
    files = {f"main/{split}-00000-of-00001.parquet": parquet([{"question": question}]) for split in ("train", "test")}
    hub.push("openai/gsm8k", {"README.md": card(subsets), **files})
    page = rule_texts.prose()
    texts = [
        f"{page} Ask a@firm.com.",
        f"{page} Ask a@firm.com.",
        GERMAN,
        f"{page}\n{question}",
        f"{page}\nThe code is f() {{ return }}.",
        page,
    ]
    save("data/crawl/pages.jsonl", jsonl({"id": str(n), "text": text} for n, text in enumerate(texts)))
    manifest = run_recipe("fineweb")
    reasons = ["duplicate", "language", "contaminated_gsm8k", "c4_curly_bracket", "near_duplicate"]
    assert manifest.totals.dropped == dict.fromkeys(reasons, 1)
    assert (written_ids(), manifest.totals.documents_changed) == ({"0"}, 2)  # masking comes before dedup


def test_fineweb_warc_goes_from_a_crawl_to_shards(run_recipe):
    page = rule_texts.prose().replace("\n", "</p><p>")
    save("data/crawl/a.warc.gz", gzip.compress(crawl([page, page, GERMAN])))
    manifest = run_recipe("fineweb_warc")
    assert manifest.totals.dropped == {"warc_warcinfo": 1, "warc_request": 3, "language": 1, "duplicate": 1}
    assert {url for row in written_rows() for url in row["url"]} == {"https://site.example/0"}


def classifier(path, examples):
    """Train a small fastText model on one text for each label."""
    save("examples.txt", "".join(f"__label__{label} {text}\n" for label, text in examples.items()).encode() * 100)
    Path(path).parent.mkdir(exist_ok=True)
    fasttext.train_supervised("examples.txt", dim=10, epoch=50, lr=1, thread=1, verbose=0).save_model(path)


def test_dclm_filters_removes_repeated_passages_and_keeps_the_pages_that_score_well(run_recipe):
    def paragraph(seed, words):
        choose = random.Random(seed).choice
        return " ".join(f"{choose(words)} {choose(['the', 'of', 'and', *words])}" for _ in range(40)) + "."

    good = sorted(set(" ".join(SUBJECTS + ACTIONS + OBJECTS + ENDINGS).split()))
    bad = [f"{one}{other}" for one in ("cheap", "free", "hot", "best") for other in ("pills", "bets", "loans", "deals")]
    first, second, spam = paragraph(0, good), paragraph(1, good), paragraph(2, bad)
    classifier("models/lid.176.bin", {"en": f"{first} {second} {spam}", "de": GERMAN})
    classifier("models/openhermes_reddit_eli5_vs_rw_v2_bigram_200k_train.bin", {"hq": f"{first} {second}", "cc": spam})
    pages = [first, f"{second}</p><p>{first}", first, spam, GERMAN, "The old harbour.", "</p><p>".join([second] * 3)]
    save("data/crawl/a.warc.gz", gzip.compress(crawl(pages)))
    manifest = run_recipe("dclm", "save_documents=true")
    assert {step.name: step.dropped for step in manifest.sources["crawl"].steps if step.dropped} == {
        "fasttext": {"fasttext_below_min": 1},
        "gopher_quality": {"gopher_quality_short_doc": 1},
        "gopher_repetition": {"gopher_repetition_dup_para_frac": 1},
        "repeated_passages": {"repeated_passages": 1},
        "where": {"where_quality": 1},
    }
    assert [text.strip() for text in pq.read_table("out/documents")["text"].to_pylist()] == [first, second]
    assert [len(row["input_ids"]) for row in written_rows()] == [2049]


def test_starcoder2_extras_reads_the_parquet_files_of_six_subsets(hub, run_recipe):
    subsets = ["ir_cpp", "ir_python", "ir_rust", "ir_low_resource", "documentation", "kaggle"]
    shard = parquet([{"content": code(n)} for n in range(5)])
    files = {f"{subset}/train-00000-of-00001.parquet": shard for subset in [*subsets, "issues"]}
    hub.push("bigcode/starcoder2data-extras", {**files, "kaggle/provenance.json": "{}"})
    manifest = run_recipe("starcoder2_extras")
    assert [manifest.sources[subset].documents_written for subset in subsets] == [5] * 6
    assert manifest.totals.documents_written == 30


NEMOTRON_V1_FOLDERS = {
    "high": "quality=high/kind=actual/kind2=actual",
    "high_synthetic": "quality=high/kind=synthetic/kind2=distill",
    "medium_high": "quality=medium-high/kind=actual/kind2=actual",
    "medium": "quality=medium/kind=actual/kind2=actual",
    "medium_low": "quality=medium-low/kind=actual/kind2=actual",
    "low": "quality=low/kind=actual/kind2=actual",
    "low_synthetic": "quality=low/kind=synthetic/kind2=wrap_medium",
}


@pytest.mark.parametrize("suffix", [".jsonl.zstd", ".jsonl.zst"])
def test_nemotron_cc_has_a_source_for_each_quality_split(run_recipe, suffix):
    for name, folder in NEMOTRON_V1_FOLDERS.items():
        pages = jsonl({"text": prose(n), "language": "eng", "warc_record_id": f"{name}-{n}"} for n in range(3))
        save(f"data/nemotron_cc/{folder}/CC-MAIN-2013-20-part-00000{suffix}", pa.compress(pages, "zstd", asbytes=True))
    manifest = run_recipe("nemotron_cc")
    assert [manifest.sources[name].documents_written for name in NEMOTRON_V1_FOLDERS] == [3] * 7
    assert written_ids() == {f"{name}-{n}" for name in NEMOTRON_V1_FOLDERS for n in range(3)}


def test_nemotron_cc_v2_runs_with_the_sources_in_the_comment(hub, run_recipe):
    lines = (CONFIGS / "nemotron_cc.yaml").read_text().splitlines()
    sources = yaml.safe_load("\n".join(line[1:] for line in lines if line.startswith("#   ")))
    folders = ["High-Quality", "High-Quality-Synthetic", "Medium-High-Quality", "Medium-Quality"]
    shard = parquet([{"text": prose(n)} for n in range(3)])
    hub.push("nvidia/Nemotron-CC-v2", {f"{folder}/part_000000.parquet": shard for folder in folders}, gated=True)
    with pytest.MonkeyPatch.context() as environment:
        environment.setenv("HF_TOKEN", TOKEN)
        manifest = run_recipe("nemotron_cc", f"sources={json.dumps(sources)}")
    assert [manifest.sources[source["name"]].documents_written for source in sources] == [3] * 4


def test_nsf_awards_keep_their_numbers_and_skip_the_provenance_file(run_recipe):
    abstracts = {"0100001": prose(1), "0100002": None, "0100003": prose(3)}
    awards = [{"awd_id": n, "awd_titl_txt": "Tides", "awd_abstract_narration": text} for n, text in abstracts.items()]
    save("data/nsf_awards/2001.parquet", parquet(awards))
    save("data/nsf_awards/provenance.json", b'{"source": "NSF"}')
    manifest = run_recipe("nsf_awards")
    assert manifest.totals.documents_read == 3
    assert sum(manifest.totals.dropped.values()) == 1
    assert written_ids() == {"0100001", "0100003"}


def push_english_mixture(hub):
    def pages(field):
        texts = {"german": GERMAN, "short": "Too short.", **{f"page-{n}": prose(n) for n in range(200)}}
        return [{field: text, "id": name} for name, text in texts.items()]

    shard = "train-00000-of-00001.parquet"
    hub.push("tiiuae/falcon-refinedweb", {f"data/{shard}": parquet(pages("content"))})
    hub.push("DKYoon/SlimPajama-6B", {f"data/{shard}": parquet(pages("text"))})
    wikipedia = card({name: {"train": f"{name}/train-*"} for name in ("20231101.de", "20231101.en")})
    hub.push("wikimedia/wikipedia", {"README.md": wikipedia, f"20231101.en/{shard}": parquet(pages("text"))})
    c4 = card({"en": {"train": "en/c4-train.*.json.gz", "validation": "en/c4-validation.*.json.gz"}})
    c4_shard = gzip.compress(jsonl(pages("text")))
    hub.push("allenai/c4", {"README.md": c4, "c4.py": "", "en/c4-train.00000-of-01024.json.gz": c4_shard})
    programs = gzip.compress(jsonl({"content": code(n), "path": f"{n}.py"} for n in range(202)))
    hub.push("codeparrot/codeparrot-clean", {"file-000000000001.json.gz": programs})


def test_english_mixture_filters_trains_and_mixes(hub, run_recipe):
    push_english_mixture(hub)
    manifest = run_recipe("english_mixture", "tokenizer.train.vocab_size=400")
    weights = {"refinedweb": 0.4, "wikipedia": 0.2, "c4": 0.15, "slimpajama": 0.15, "code": 0.1}
    shares = {name: manifest.sources[name].tokens / manifest.totals.tokens for name in weights}
    assert shares == pytest.approx(weights, abs=0.05)
    assert manifest.totals.documents_read == 5 * 202
    assert not written_ids() & {"german", "short"}
    assert manifest.tokenizer.vocab_size <= 400
    assert masks_passwords(manifest.sources["code"])


def test_chat_mix_masks_conversations_and_prompts(hub, run_recipe):
    turns = [[{"role": role, "content": prose(f"{role}{n}")} for role in ("user", "assistant")] for n in range(60)]
    records = {
        ("HuggingFaceTB/smol-smoltalk", "default"): [{"messages": each} for each in turns],
        ("openai/gsm8k", "main"): [{"question": prose(-n, 2), "answer": f"It is {n}."} for n in range(60)],
        ("HuggingFaceFW/fineweb", "sample-10BT"): [{"text": prose(n)} for n in range(60)],
    }
    for (repository, subset), rows in records.items():
        hub.push(repository, {"README.md": card({subset: {"train": "data/*"}}), "data/0.parquet": parquet(rows)})
    programs = gzip.compress(jsonl({"content": code(n)} for n in range(60)))
    hub.push("codeparrot/codeparrot-clean", {"file-000000000001.json.gz": programs})
    manifest = run_recipe("chat_mix")
    is_masked = {name: each.tokens_with_loss < each.tokens for name, each in manifest.sources.items()}
    assert is_masked == {"chat": True, "problems": True, "web": False, "code": False}
    assert masks_passwords(manifest.sources["code"])
    assert manifest.sources["chat"].tokens / manifest.totals.tokens == pytest.approx(0.4, abs=0.05)
