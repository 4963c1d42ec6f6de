"""The cases for `fineweb2`, and their corpus: the Debian Handbook in ten languages.

The translations have about 10 MB of text. So a page is a run of real paragraphs from a random place, and each paragraph
is on many pages. That helps the tokenizer, which caches words, and not the segmenters.
"""

import html
import random
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks import agreement
from benchmarks.bench import Bench, Result
from benchmarks.corpus import read_records, unpacked
from benchmarks.timing import Command, compare, measure
from benchmarks.web_corpus import WebCorpus
from tests.services.environments import environment
from tests.support import ROOT, tokenizer_folder

PEER_SLICE = 16_000_000
# Each translation's share of the bytes, in 24ths. A third is in scripts without spaces.
SHARES = {"zh-CN": 4, "ja-JP": 4, **dict.fromkeys("ru-RU ar-MA de-DE es-ES fr-FR it-IT pt-BR en-US".split(), 2)}

_WARM = Command([sys.executable, "-m", "beam_tok.warm"])
_PEER = ("datatrove==0.10.1", "orjson", "regex", "spacy==3.8.*", "tokenizers<1", "xxhash<4")
_PEER_LANGUAGES = ("pycld2", "jieba", "sudachipy", "sudachidict-core")


def _paragraphs(folder: Path) -> Iterator[str]:
    for page in sorted(folder.glob("*.html")):
        for paragraph in re.findall(r'(?s)<div\s[^>]*class="para">(.*?)</div>', page.read_text("utf-8")):
            yield " ".join(html.unescape(re.sub("<[^>]+>", "", paragraph)).split())


def _pages() -> Iterator[dict[str, str]]:
    with unpacked(["debian-handbook"]) as root:
        books = {name: list(_paragraphs(root / "usr/share/doc/debian-handbook/html" / name)) for name in SHARES}
    english = set(books["en-US"])  # a translation keeps the paragraphs that nobody has translated
    books |= {name: [each for each in book if each not in english] for name, book in books.items() if name != "en-US"}
    rng, sizes, number = random.Random(0), dict.fromkeys(SHARES, 0), 0
    while True:
        name = min(sizes, key=lambda name: sizes[name] / SHARES[name])
        count = round(min(rng.lognormvariate(2.2, 0.8), 100)) + 1
        first = rng.randrange(len(books[name]) - count)
        text = "\n".join(books[name][first : first + count])
        sizes[name], number = sizes[name] + len(text.encode()), number + 1
        yield {"id": f"{name}-{number}", "text": text}


class Translations(WebCorpus):
    def pages(self) -> Iterator[dict[str, str]]:
        return _pages()


def _ours(bench: Bench, source: Path) -> Command:
    measure(_WARM)
    return bench.ours("fineweb2", source, "curate=[language, fineweb2]")


def fineweb2(bench: Bench) -> Result:
    """language and fineweb2 with tokenizing, beside the plain job, on ten languages."""
    source = Translations(bench.folder / "translations").jsonl()
    result = compare({"plain": bench.ours("plain", source), "fineweb2": _ours(bench, source)}, bench.rounds)
    totals = bench.manifest("fineweb2")["totals"]
    return {**result, "kept %": round(100 * totals["documents_written"] / totals["documents_read"], 1)}


def fineweb2_peer(bench: Bench) -> Result:
    """The same steps in datatrove on a slice of 16 MB, beside ours on the whole."""
    corpus, out = Translations(bench.folder / "translations"), bench.out("datatrove")
    sources = {"ours": corpus.jsonl(), "datatrove": corpus.slice(PEER_SLICE)}
    peer = [environment(*_PEER, *_PEER_LANGUAGES), ROOT / "benchmarks/multilingual_peer.py"]
    peer += [tokenizer_folder("gpt2") / "tokenizer.json", sources["datatrove"], out]
    result = compare({"ours": _ours(bench, sources["ours"])}, bench.rounds)
    result |= compare({"datatrove": Command(peer, out)}, 1)
    sizes = {name: sum(path.stat().st_size for path in source.iterdir()) for name, source in sources.items()}
    rates = {name: sizes[name] / 1e6 / result[name].seconds for name in sources}
    read = {record["id"] for path in sources["datatrove"].iterdir() for record in read_records(path)}
    theirs = {id for path in out.glob("*.kept") for id in path.read_text().splitlines()}
    alike = 1 - len((agreement.our_ids(bench.out("fineweb2")) & read) ^ theirs) / len(read)
    assert alike >= 0.95, f"Only {alike:.1%} of the slice's documents got the same verdict."
    return {
        **result,
        **{f"{name}, MB/s": round(rate, 3) for name, rate in rates.items()},
        "times as fast": round(rates["ours"] / rates["datatrove"], 1),
        "same verdict %": round(100 * alike, 2),
    }
