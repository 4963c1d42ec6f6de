"""The curation benchmark's corpus: 400 MB shaped like text from web pages, of which FineWeb's rules keep about 60%.

Debian has too little prose for that. So a page is a run of real sentences with one word in seven replaced, which leaves
few near-duplicates, set among menus, listings and footers. Some pages quote a generated question.
"""

import gzip
import html
import itertools
import random
import re
from collections.abc import Iterator
from pathlib import Path

import orjson
from xopen import xopen

from benchmarks.corpus import FILES, Corpus, read_records, unpacked

PACKAGES = ("anarchism", "debian-handbook", "python3.11-doc", "dict-foldoc", "jargon-text", "fortunes")  # of Debian 12
SIZE = 400_000_000
QUESTIONS = 1000
PLANTED_EVERY = 500  # pages

_ORIGINALS_HELD = 500_000
_PAGES = ("doc/anarchism/html/*.html", "doc/debian-handbook/html/en-US/*.html", "doc/python3.11/html/*/*.html")
_SENTENCE = re.compile(r"""[A-Z"“][^{}<>|=_\\@#]{20,500}[.?!]["”]?""")
_MENU = "Home|News|About us|Contact|Log in|Search|Share|Archive|Read more|Next article|Subscribe|Comments".split("|")
_FOOTERS = (
    "© All rights reserved.",
    "This site uses cookies to remember your choices.",
    "Please enable JavaScript to see the comments.",
    "Read our privacy policy and terms of use.",
    "Sign up for our newsletter – it’s free!",
)


def _paragraphs(share: Path) -> Iterator[str]:
    for pattern in _PAGES:
        for page in sorted(share.glob(pattern)):
            for paragraph in re.split(r"(?i)</?(?:p|div|pre)\b[^>]*>", page.read_text("utf-8", "replace")):
                yield html.unescape(re.sub("<[^>]+>", "", paragraph))
    for name in ("dictd/foldoc.dict.dz", "doc/jargon-text/jargon.txt.gz"):
        text = gzip.decompress((share / name).read_bytes()).decode(errors="replace")
        yield from re.sub("[{}]", "", text).split("\n\n")
    for index in sorted(share.glob("games/fortunes/*.dat")):
        yield from index.with_suffix("").read_text("utf-8", "replace").split("\n%\n")


def _sentences(share: Path) -> list[list[str]]:
    """Each distinct sentence that is mostly plain words, in the order of the text."""
    pieces = (piece for text in _paragraphs(share) for piece in re.split(r"(?<=[.?!]) ", " ".join(text.split())))
    sentences = (piece.split() for piece in dict.fromkeys(pieces) if _SENTENCE.fullmatch(piece))
    return [words for words in sentences if sum(map(str.isalpha, words)) >= 0.75 * len(words)]


def _questions() -> list[str]:
    rng = random.Random(0)
    names = "Ada Bruno Chen Dara Emil Farah Goran Hana Ivo Jun".split()
    goods = "apples stamps tickets marbles candles pencils eggs tiles".split()

    def question() -> str:
        (one, other), good, (a, b, c) = rng.sample(names, 2), rng.choice(goods), rng.sample(range(2, 500), 3)
        return (
            f"{one} has {a + b} {good} and gives {b} of them to {other}. Then {one} buys {c} more {good} at "
            f"${rng.randint(2, 9)} each. How many {good} does {one} have after {other} returns {b // 2} of them?"
        )

    return [question() for _ in range(QUESTIONS)]


class _Writer:
    def __init__(self, sentences: list[list[str]]) -> None:
        self._sentences = sentences
        self._words = [word for sentence in sentences for word in sentence if word.isalpha()]
        self._questions = _questions()
        self._rng = random.Random(0)

    def record(self, number: int) -> dict[str, str]:
        site, lines, is_planted = self._rng.randrange(5000), self._lines(), number % PLANTED_EVERY == 0
        if is_planted:
            lines.insert(len(lines) // 2, self._rng.choice(self._questions))
        return {
            "id": f"{'planted' if is_planted else 'page'}-{number}",
            "text": "".join(line + self._rng.choice(("\n", "\n\n")) for line in lines).strip(),
            "url": f"https://www.site{site}.example/{self._phrase(2, 5).lower().replace(' ', '-')}",
        }

    def _lines(self) -> list[str]:
        rng = self._rng
        size = min(rng.lognormvariate(7.55, 1.1), 100_000)
        body = list(self._article(size))
        if rng.random() < 0.1:  # an index, or a page with nothing on it
            body = [self._phrase(2, 12).capitalize() for _ in range(rng.randint(1, 40))] + body[:2]
        if rng.random() < 0.22:  # a shop or a table of results
            body += [self._listing() for _ in range(int(size / 90) + 1)]
        if rng.random() < 0.13:  # teasers that repeat the article
            body += rng.choices(body, k=rng.randint(1, 1 + len(body) // 4))
        if rng.random() < 0.05:
            body.append(f"Write to {self._phrase(2, 2).lower().replace(' ', '.')}@mail.example.org with questions.")
        if rng.random() < 0.005:
            body.append(f"This comment was posted from 93.184.{rng.randrange(256)}.{rng.randrange(256)} last week.")
        if rng.random() < 0.01:
            body.append("var settings = { theme: 'light' };")
        menu, footer = rng.sample(_MENU, rng.randrange(8)), rng.sample(_FOOTERS, rng.randrange(3))
        return [*menu, self._phrase(3, 9).title(), *body, *footer]

    def _article(self, size: float) -> Iterator[str]:
        place = self._rng.randrange(len(self._sentences))
        while size > 0:
            count = self._rng.choice((1, 1, 1, 2, 2, 3, 4))
            paragraph = self._varied([word for words in self._sentences[place : place + count] for word in words])
            if self._rng.random() < 0.4:
                yield self._rng.choice(("", "", "• ")) + self._phrase(2, 9).capitalize()
            yield paragraph
            size, place = size - len(paragraph), (place + count) % len(self._sentences)

    def _varied(self, words: list[str]) -> str:
        for place in range(self._rng.randrange(7), len(words), 7):
            if words[place].isalpha():
                words[place] = self._rng.choice(self._words)
        return " ".join(words)

    def _listing(self) -> str:
        price, day, votes = self._rng.randrange(100, 9999), self._rng.randint(1, 28), self._rng.randrange(500)
        return f"{self._phrase(1, 4).title()} – €{price / 100:.2f} | {day} May ({votes})"

    def _phrase(self, least: int, most: int) -> str:
        start = self._rng.randrange(len(self._words) - most)
        return " ".join(self._words[start : start + self._rng.randint(least, most)])


def web_pages() -> Iterator[dict[str, str]]:
    with unpacked(PACKAGES) as root:
        writer = _Writer(_sentences(root / "usr/share"))
    return map(writer.record, itertools.count())


def _with_copies(words: list[str]) -> Iterator[str]:
    """Texts of 20 words. One in twenty repeats an earlier one, and as many add a word to it: a similarity of 0.94."""
    rng, earlier = random.Random(0), list[str]()
    for number in itertools.count():
        if number % 10 == 9:
            yield rng.choice(earlier) + (f" {number}" if number % 20 == 9 else "")
            continue
        text = " ".join(rng.choices(words, k=20))
        if len(earlier) < _ORIGINALS_HELD:
            earlier.append(text)
        else:
            earlier[rng.randrange(_ORIGINALS_HELD)] = text
        yield text


class WebCorpus(Corpus):
    """Give it a folder of its own. A page that quotes a question has an id that starts with `planted`."""

    def pages(self) -> Iterator[dict[str, str]]:
        return web_pages()

    def jsonl(self) -> Path:
        def make(folder: Path) -> None:
            pages = self.pages()
            for n in range(FILES):
                with open(folder / f"part-{n:02}.jsonl", "wb") as file:
                    while file.tell() < SIZE / FILES:
                        file.write(orjson.dumps(next(pages)) + b"\n")

        return self._made("jsonl", make)

    def slice(self, size: int) -> Path:
        """The start of each file, of about `size` bytes in all."""

        def make(folder: Path) -> None:
            for path in self._files():
                with path.open("rb") as file:
                    (folder / path.name).write_bytes(b"".join(file.readlines(size // FILES)))

        return self._made(f"slice-{size}", make)

    def varied(self, size: int) -> Path:
        """As many copies of the files as have `size` bytes. Each spells common words its own way, so few are near."""

        def make(folder: Path) -> None:
            left = size
            for copy, path in ((copy, path) for copy in itertools.count() for path in self._files()):
                content = path.read_bytes()
                for word in (b" the", b" a", b" is", b" in") if copy else ():
                    content = content.replace(word + b" ", b"%s%c%c " % (word, 97 + copy // 26, 97 + copy % 26))
                (folder / f"{copy:03}-{path.name}").write_bytes(content)
                if (left := left - len(content)) <= 0:
                    return

        return self._made(f"varied-{size}", make)

    def gzipped(self) -> Path:
        """All pages in one gzipped file."""

        def make(folder: Path) -> None:
            with xopen(folder / "all.jsonl.gz", "wb", threads=0) as file:
                for path in self._files():
                    file.write(path.read_bytes())

        return self._made("gzipped", make)

    def in_short_records(self) -> Path:
        """The same text, cut into records of 300 characters."""

        def make(folder: Path) -> None:
            for path in self._files():
                texts = (record["text"] for record in read_records(path))
                pieces = (text[start : start + 300] for text in texts for start in range(0, len(text), 300))
                with open(folder / path.name, "wb") as file:
                    file.writelines(orjson.dumps({"text": piece}) + b"\n" for piece in pieces if piece.strip())

        return self._made("in_short_records", make)

    def with_copies(self, count: int) -> Path:
        """Short records made of the pages' words."""

        def make(folder: Path) -> None:
            pages = itertools.islice(read_records(self._files()[0]), 1000)
            texts = _with_copies([word for page in pages for word in page["text"].split() if word.isalpha()])
            for n in range(FILES):
                with open(folder / f"part-{n:02}.jsonl", "wb") as file:
                    own = itertools.islice(texts, count // FILES)
                    file.writelines(orjson.dumps({"text": text}) + b"\n" for text in own)

        return self._made(f"with_copies-{count}", make)

    def questions(self) -> Path:
        def make(folder: Path) -> None:
            records = ({"id": f"question-{n}", "question": text} for n, text in enumerate(_questions()))
            (folder / "part.jsonl").write_bytes(b"".join(orjson.dumps(record) + b"\n" for record in records))

        return self._made("questions", make)
