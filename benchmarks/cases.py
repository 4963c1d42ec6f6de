"""The cases. Each times whole commands side by side, and checks their ids."""

import json
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks import agreement, chat, crawls, labelling, multilingual, scaling, scoring
from benchmarks.bench import BIN, Bench, Result, printed_by
from benchmarks.corpus import read_records
from benchmarks.far_away import far_away
from benchmarks.timing import Command, compare, measure, peak_memory, watching_size
from tests.support import reference_ids, tokenizer_folder

CASES: dict[str, Callable[[Bench], Result]] = {}
CLEANING = (
    "filter.min_chars=200",
    "normalize={unicode: nfc, line_ends: true, control_characters: true, strip: true, max_whitespace: 128}",
)
DECISIONS = ("dedup=exact", "shuffle=true")
OLD_LIBRARY_SLICE = 100_000_000
PEER_SLICE = 16_000_000
RECORDS = (1_000_000, 10_000_000)
SHARDS = (200, 2000)
WARM = Command([sys.executable, "-m", "beam_tok.warm"])


def case(function: Callable[[Bench], Result]) -> Callable[[Bench], Result]:
    CASES[function.__name__] = function
    return function


@case
def main(bench: Bench) -> Result:
    """GPT-2 on the corpus, beside the bare loop and `datasets`."""
    return _beside_peers(bench, bench.corpus.jsonl())


@case
def web(bench: Bench) -> Result:
    """The same on web-shaped pages."""
    return _beside_peers(bench, bench.web.jsonl())


@case
def short(bench: Bench) -> Result:
    """The same on those pages cut into records of 300 characters."""
    return _beside_peers(bench, bench.web.in_short_records())


@case
def no_repeats(bench: Bench) -> Result:
    """The same on the corpus without its repeated lines, which a tokenizer's cache gains least from."""
    return _beside_peers(bench, bench.corpus.distinct_lines())


@case
def memory(bench: Bench) -> Result:
    """The plain job's peak memory with two workers, on each kind of text and on ten times the web pages."""
    web = bench.web
    sources = {
        "code": bench.corpus.jsonl(),
        "web": web.jsonl(),
        "short": web.in_short_records(),
        "tenfold": web.tenfold(),
    }
    return {name: peak_memory(bench.ours("ours", source, flags=("--workers=2",))) for name, source in sources.items()}


def _beside_peers(bench: Bench, source: Path) -> Result:
    commands = {"ours": bench.ours("ours", source), **{peer: bench.peer(peer, source) for peer in ("bare", "datasets")}}
    result = compare(commands, max(bench.rounds, 5))
    for peer in ("bare", "datasets"):
        agreement.check_rows(bench.out("ours"), bench.out(peer))
    return {**result, "tokens": bench.manifest("ours")["totals"]["tokens"]}


@case
def old_library(bench: Bench) -> Result:
    """The peers that run on tokenizers 0.23, beside us on 1.x and on 0.23. Ten minutes."""
    source = bench.corpus.jsonl()
    ours = {"ours": bench.ours("ours", source), "ours on 0.23": bench.ours("old", source, old=True)}
    peers = {"datasets on 0.23": bench.peer("datasets", source, old=True), "datatrove": bench.peer("datatrove", source)}
    result = compare(ours, bench.rounds) | compare(peers, 1)
    agreement.check_rows(bench.out("old"), bench.out("datasets"))
    agreement.check_datatrove(bench.out("ours"), bench.out("datatrove"))
    return {**result, "engine": bench.manifest("old")["tokenizer"]["engine"]}


@case
def beside_transformers(bench: Bench) -> Result:
    """A base install on tokenizers 0.23, to which transformers lowers it, beside 1.x alone. 100 MB of web pages."""
    source, result = bench.web.slice(OLD_LIBRARY_SLICE), Result()
    for name in ("gpt2", "smollm2", "bert"):
        new = bench.ours("new", source, "tokenizer.engine=reference", tokenizer=tokenizer_folder(name))
        old = bench.ours("old", source, tokenizer=tokenizer_folder(name), old=True)
        result |= compare({f"{name} on 1.x": new, f"{name} on 0.23": old}, bench.rounds)
        agreement.check_same_documents(bench.out("new"), bench.out("old"))
        chosen = bench.manifest("old")["tokenizer"]
        assert chosen["versions"]["tokenizers"].startswith("0.23")
        result[f"{name}'s engine on 0.23"] = chosen["engine"]
    return result


@case
def bert(bench: Bench) -> Result:
    """BERT, beside `datasets`."""
    source, file = bench.corpus.jsonl(), tokenizer_folder("bert") / "tokenizer.json"
    ours = bench.ours("ours", source, "tokenizer.special_tokens=parse", tokenizer=file)  # as the peer does
    result = compare({"ours": ours, "datasets": bench.peer("datasets", source, file)}, bench.rounds)
    agreement.check_rows(bench.out("ours"), bench.out("datasets"))
    return {**result, "engine": bench.manifest("ours")["tokenizer"]["engine"]}


@case
def tenfold(bench: Bench) -> Result:
    """Ten times the corpus, in 160 files and in one, beside the bare loop and the small run."""
    corpus = bench.corpus
    commands = {
        "small": bench.ours("small", corpus.jsonl()),
        "ours": bench.ours("ours", corpus.tenfold()),
        "bare": bench.peer("bare", corpus.tenfold()),
        "one file": bench.ours("one", corpus.one_file()),
    }
    result = compare(commands, 1)
    agreement.check_rows(bench.out("ours"), bench.out("bare"))
    agreement.check_same_documents(bench.out("ours"), bench.out("one"))
    return result


@case
def formats(bench: Bench) -> Result:
    """zstd JSONL and Parquet beside plain JSONL; and plain JSONL with a length filter and normalizing."""
    forms = {"jsonl": bench.corpus.jsonl(), "zstd": bench.corpus.zstd(), "parquet": bench.corpus.parquet()}
    commands = {name: bench.ours(name, source) for name, source in forms.items()}
    result = compare({**commands, "cleaned": bench.ours("cleaned", forms["jsonl"], *CLEANING)}, bench.rounds)
    for name in ("zstd", "parquet"):
        agreement.check_same_documents(bench.out("jsonl"), bench.out(name))
    return result


@case
def packing(bench: Bench) -> Result:
    """Each strategy's time, padding and cut documents, at 2048."""
    strategies = ("concat", "best_fit", "tight")
    result: Result = compare({s: bench.ours(s, bench.corpus.jsonl(), f"pack.strategy={s}") for s in strategies}, 1)
    for strategy in strategies:
        agreement.check_same_documents(bench.out("concat"), bench.out(strategy))
        totals = bench.manifest(strategy)["totals"]
        result[f"{strategy} padding %"] = round(100 * totals["padding"] / (totals["padding"] + totals["tokens"]), 3)
        result[f"{strategy} documents cut"] = totals["documents_cut"]
    return result


@case
def sentencepiece(bench: Bench) -> Result:
    """T5's .model beside `sentencepiece` alone, and with a length filter and normalizing."""
    source, model = bench.corpus.jsonl(), tokenizer_folder("t5") / "spiece.model"
    commands = {
        "ours": bench.ours("ours", source, tokenizer=model),
        "alone": bench.peer("sentencepiece", source, model),
        "cleaned": bench.ours("cleaned", source, *CLEANING, tokenizer=model),
    }
    result = compare(commands, 1)
    totals = bench.manifest("ours")["totals"]
    counted = sum(int(path.read_text()) for path in bench.out("sentencepiece").iterdir())
    assert counted == totals["tokens"] - totals["documents_written"]
    check = [BIN / "beam-tok", "verify", bench.out("ours"), "--against-source", "1000"]
    measure(Command(check))
    return result


@case
def training(bench: Bench) -> Result:
    """Training a tokenizer on a 16 MB sample of the corpus, and of ten times the corpus."""
    commands = {}
    for name, source in (("corpus", bench.corpus.jsonl()), ("tenfold", bench.corpus.tenfold())):
        words = [BIN / "beam-tok", "train-tokenizer", "--input", source, "--to", bench.out(name) / "trained.model"]
        commands[name] = Command([*words, "--set=tokenizer.train.sample_size=16MB"], bench.out(name))
    return compare(commands, 1)


@case
def decisions(bench: Bench) -> Result:
    """Dedup, a mix of nine tenths of the tokens, and a shuffle, beside the plain run; and on ten times the corpus."""
    source = bench.corpus.jsonl()
    commands = {"plain": bench.ours("plain", source), "all": bench.ours("all", source, *DECISIONS, "mix.tokens=196M")}
    large = bench.ours("large", bench.corpus.tenfold(), *DECISIONS, "mix.tokens=1960M")
    return compare(commands, bench.rounds) | compare({"all, tenfold": large}, 1)


@case
def dedup_memory(bench: Bench) -> Result:
    """Exact and near dedup on one and ten million short records, of which a tenth are copies or near copies."""
    measure(WARM)
    result: Result = {}
    for records in RECORDS:
        for method, planted in (("exact", 0.05), ("near", 0.1)):
            command = bench.ours("dedup", bench.web.with_copies(records), f"dedup={method}")
            result |= compare({f"{method}, {records:,}": command}, 1)
            share = sum(bench.manifest("dedup")["totals"]["dropped"].values()) / records
            assert abs(share - planted) < 0.003, f"{method} dedup dropped {share:.2%}."
    return result


@case
def corpus_steps(bench: Bench) -> Result:
    """repeated_lines with tokenizing beside the plain job, on web-shaped text; then on ten times that text."""

    def without_lines(name: str, source: Path, most: int) -> Command:
        return bench.ours(name, source, f"curate=[{{repeated_lines: {{max_documents: {most}}}}}]")

    source = bench.web.jsonl()
    commands = {"plain": bench.ours("plain", source), "repeated_lines": without_lines("lines", source, 6)}
    result: Result = compare(commands, bench.rounds)
    result |= compare({"ten times the text": without_lines("tenfold", bench.web.tenfold(), 60)}, 1)
    once, tenfold = (bench.manifest(name)["sources"]["data"]["steps"][1]["counts"] for name in ("lines", "tenfold"))
    assert tenfold["lines_removed"] == 10 * once["lines_removed"] > 0
    return result | once


@case
def passages(bench: Bench) -> Result:
    """repeated_passages with tokenizing beside the plain job, on web-shaped text; then on ten times that text."""
    measure(WARM)
    source, step = bench.web.jsonl(), "curate=[repeated_passages]"
    commands = {"plain": bench.ours("plain", source), "repeated_passages": bench.ours("passages", source, step)}
    result: Result = compare(commands, bench.rounds)
    result |= compare({"ten times the text": bench.ours("tenfold", bench.web.tenfold(), step)}, 1)
    once, tenfold = (bench.manifest(name)["sources"]["data"] for name in ("passages", "tenfold"))
    dropped = tenfold["dropped"]["repeated_passages"]
    assert 0.85 < dropped / tenfold["documents_read"] < 0.92  # all but the first of the ten copies
    added = result["repeated_passages"].cpu_seconds - result["plain"].cpu_seconds
    return result | {"CPU s added for each MB": round(added / once["bytes_read"] * 1e6, 3)} | once["steps"][1]["counts"]


@case
def secrets(bench: Bench) -> Result:
    """secrets with tokenizing beside the plain job, on web-shaped text; then on ten times that text."""
    source, step = bench.web.jsonl(), "curate=[secrets]"
    commands = {"plain": bench.ours("plain", source), "secrets": bench.ours("secrets", source, step)}
    result: Result = compare(commands, bench.rounds)
    return result | compare({"ten times the text": bench.ours("tenfold", bench.web.tenfold(), step)}, 1)


@case
def shuffle_scaling(bench: Bench) -> Result:
    """A shuffle of 200 and of 2,000 blocks of 90 kB on one worker: time, and the most scratch space."""
    result: Result = {}
    for shards in SHARDS:
        name, source = f"{shards:,} shards", bench.corpus.even_records(1000 * shards)
        command = bench.ours(str(shards), source, "block_size=90kB", "shuffle=true", flags=("--workers=1",))
        with watching_size(bench.out(str(shards)), ".beam_tok/*/scratch") as sizes:
            result |= compare({name: command}, 1)
        manifest = bench.manifest(str(shards))
        assert abs(len(manifest["shards"]) - shards) <= 1
        result[f"{name}: scratch MB"] = round(max(sizes) / 1e6, 1)
        result[f"{name}: scratch B/token"] = round(max(sizes) / manifest["totals"]["tokens"], 1)
    return result


def _curating(bench: Bench, name: str, source: Path, *settings: str) -> Command:
    measure(WARM)
    return bench.ours(name, source, _curate_setting(bench), *settings)


def _curate_setting(bench: Bench) -> str:
    against = {"name": "questions", "path": str(bench.web.questions()), "text_field": "question"}
    steps = ["fineweb", {"decontaminate": {"against": [against]}}, "pii"]
    return f"curate={json.dumps(steps)}"


@case
def curation(bench: Bench) -> Result:
    """fineweb, decontaminate and pii with tokenizing, and with near dedup, beside the plain job, on web-shaped text."""
    source = bench.web.jsonl()
    commands = {
        "plain": bench.ours("plain", source),
        "curated": _curating(bench, "curated", source),
        "curated, near dedup": _curating(bench, "near", source, "dedup=near"),
    }
    result: Result = compare(commands, max(bench.rounds, 5))
    result["near copies"] = bench.manifest("near")["totals"]["dropped"].get("near_duplicate", 0)
    totals = bench.manifest("curated")["totals"]
    assert totals["dropped"]["contaminated_questions"]
    assert not [id for id in agreement.our_ids(bench.out("curated")) if id.startswith("planted")]
    return {**result, "kept %": round(100 * totals["documents_written"] / totals["documents_read"], 1)}


@case
def single_steps(bench: Bench) -> Result:
    """Each of four more steps with tokenizing, beside the plain job, on web-shaped text."""
    measure(WARM)
    source, lines = bench.web.jsonl(), "{repeated_lines: {max_documents: 6}}"
    steps = {"secrets": "secrets", "language": "language", "lines": lines, "passages": "repeated_passages"}
    commands = {name: bench.ours(name, source, f"curate=[{step}]") for name, step in steps.items()}
    return compare({"plain": bench.ours("plain", source), **commands}, bench.rounds)


@case
def first_run(bench: Bench) -> Result:
    """fineweb, decontaminate, pii and near dedup on 8 MB, with no compiled kernel yet, and then a second time."""
    source, cache = bench.web.slice(8_000_000), bench.out("first") / "kernels"  # removed before each first run
    commands = {}
    for name in ("first", "second"):
        command = bench.ours(f"{name}/shards", source, _curate_setting(bench), "dedup=near")
        commands[name] = Command(command.words, bench.out(name), {"NUMBA_CACHE_DIR": str(cache)})
    timings = compare(commands, max(bench.rounds, 5))
    first, second = (agreement.our_documents(bench.out(f"{name}/shards")) for name in commands)
    assert all(np.array_equal(*pair) for pair in zip(first, second, strict=True))
    return {**timings, "seconds longer": round(timings["first"].seconds - timings["second"].seconds, 1)}


@case
def curation_peer(bench: Bench) -> Result:
    """The same steps in datatrove on a slice of 16 MB, beside ours on the whole."""
    sources = {"ours": bench.web.jsonl(), "datatrove": bench.web.slice(PEER_SLICE)}
    result = compare({"ours": _curating(bench, "ours", sources["ours"])}, bench.rounds)
    result |= compare({"datatrove": bench.curating_peer(sources["datatrove"])}, 1)
    sizes = {name: sum(path.stat().st_size for path in source.iterdir()) for name, source in sources.items()}
    rates = {name: sizes[name] / 1e6 / result[name].seconds for name in sources}
    read = {record["id"] for path in sources["datatrove"].iterdir() for record in read_records(path)}
    theirs = {id for path in bench.out("datatrove").glob("*.kept") for id in path.read_text().splitlines()}
    alike = 1 - len((agreement.our_ids(bench.out("ours")) & read) ^ theirs) / len(read)
    assert alike >= 0.985, f"Only {alike:.1%} of the slice's documents got the same verdict."
    return {
        **result,
        **{f"{name}, MB/s": round(rate, 3) for name, rate in rates.items()},
        "times as fast": round(rates["ours"] / rates["datatrove"], 1),
        "same verdict %": round(100 * alike, 2),
    }


@case
def huge_document(bench: Bench) -> Result:
    """One document of 64 MB on each engine, with the ids of one whole call."""
    source = bench.corpus.huge_document()
    (record,) = read_records(source / "part.jsonl")
    files = {name: tokenizer_folder(name) / "tokenizer.json" for name in ("gpt2", "bert", "t5")}
    files["t5 .model"] = tokenizer_folder("t5") / "spiece.model"
    bare = ("tokenizer.bos=none", "tokenizer.eos=none")
    commands = {name: (bench.ours("huge", source, *bare, tokenizer=file), file) for name, file in files.items()}
    for engine in ("auto", "reference"):
        command = bench.ours("huge", source, *bare, f"tokenizer.engine={engine}", old=True)
        commands[f"gpt2 on 0.23, {engine}"] = command, files["gpt2"]
    result: Result = {}
    for name, (command, file) in commands.items():
        result |= compare({name: command}, 1)
        (ids,) = agreement.our_documents(bench.out("huge"))
        assert np.array_equal(ids, reference_ids(record["text"], file)), name
    return result


@case
def start_up(bench: Bench) -> Result:
    """--help and a wrong config, beside a run on a tiny file; and planning 100,000 small files."""
    plan = [BIN / "beam-tok", "plan", "--input", bench.corpus.small_files(), "--tokenizer", tokenizer_folder("gpt2")]
    commands = {
        "tiny run": bench.ours("tiny", bench.corpus.tiny()),
        "--help": Command([BIN / "beam-tok", "--help"]),
        "wrong config": Command([BIN / "beam-tok", "run", "--set", "pack.seq_length=8"], status=2),
        "plan 100,000 files": Command(plan),
    }
    return compare(commands, bench.rounds)


@case
def gil(bench: Bench) -> Result:
    """The share of one worker's time that holds the GIL, by py-spy; and threads beside processes."""
    result: Result = {}
    for name, source in (("corpus", bench.corpus.jsonl()), ("short records", bench.corpus.short_records())):
        run = bench.ours("gil", source, flags=("--workers=1",))
        samples = []
        for only in (["--gil"], ["--idle"]):
            profile = bench.folder / "profile.txt"
            spy = [BIN / "py-spy", "record", "--nonblocking", "--format=raw", f"--output={profile}", *only, "--"]
            compare({name: Command([*spy, sys.executable, "-m", "beam_tok", *run.words[1:]], run.out)}, 1)
            stacks = [line.rpartition(" ") for line in profile.read_text().splitlines()]
            samples.append(sum(int(count) for stack, _, count in stacks if "runners/stages.py" in stack))
        result[f"{name}: share with the GIL"] = round(samples[0] / samples[1], 2)
    modes = {mode: (f"--direct_running_mode=multi_{mode}",) for mode in ("threading", "processing")}
    return result | compare(
        {mode: bench.ours(mode, bench.corpus.jsonl(), flags=f) for mode, f in modes.items()}, bench.rounds
    )


case(chat.chat)
case(crawls.warc_peer)
case(crawls.warc_memory)


@case
def tools(bench: Bench) -> Result:
    """verify and each export beside the run that made the output; and the training iterator."""
    out, target = bench.out("ours"), bench.out("export")
    commands = {"run": bench.ours("ours", bench.corpus.jsonl()), "verify": Command([BIN / "beam-tok", "verify", out])}
    for format in ("megatron", "npy", "levanter"):
        commands[format] = Command([BIN / "beam-tok", "export", out, "--format", format, "--to", target], target)
    result = compare(commands, bench.rounds)
    iterated = printed_by("benchmarks.iterate", out)
    return {**result, "iterator, M tokens/s": round(iterated["tokens"] / iterated["seconds"] / 1e6)}


@case
def scale(bench: Bench) -> Result:
    """Launching on a simulated listing of 100 TB in 500,000 files, and what its exchanges would carry."""
    return printed_by(
        "benchmarks.scale", bench.out("scale"), tokenizer_folder("gpt2"), bench.corpus.jsonl() / "part-00.jsonl"
    )


@case
def flink(bench: Bench) -> Result:
    """The corpus on a Flink cluster with two slots, beside the local run."""
    return printed_by("benchmarks.flink", bench.corpus.jsonl(), tokenizer_folder("gpt2"))


case(far_away)
case(scaling.scaling)
case(scaling.one_compressed_file)
case(scoring.score)
case(multilingual.fineweb2)
case(multilingual.fineweb2_peer)
case(labelling.shared_model)
