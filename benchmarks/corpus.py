"""The benchmark corpus: 488 MB of real text from Debian's packages, and the other forms that cases need of it.

Tokenizers cache words, so generated or repeated text would flatter them.
"""

import gzip
import html
import json
import random
import re
import shutil
import subprocess
import tarfile
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import orjson
import pyarrow as pa
import pyarrow.parquet as pq
from xopen import xopen

PACKAGES = ("linux-doc-6.1", "python3.11-doc", "dict-gcide", "debian-handbook", "linux-source-6.1")  # of Debian 12
FILES = 16
CODE_SIZE = 380_000_000
GENERATED_FROM = 200_000  # bytes; a C file larger than this is a register table
ENTRIES_IN_DOCUMENT = 20


def _texts(root: Path) -> Iterator[tuple[str, str]]:
    docs = root / "usr/share/doc"
    for page in sorted(docs.glob("**/_sources/**/*.txt")):
        yield "prose", page.read_text(errors="replace")
    with gzip.open(root / "usr/share/dictd/gcide.dict.dz") as dictionary:
        entries = dictionary.read().decode(errors="replace").split("\n\n")
    for first in range(0, len(entries), ENTRIES_IN_DOCUMENT):
        yield "dictionary", "\n\n".join(entries[first : first + ENTRIES_IN_DOCUMENT])
    for page in sorted(docs.glob("debian-handbook/html/*/*.html")):
        yield "multilingual", html.unescape(re.sub("<[^>]+>", "", page.read_text()))
    left = CODE_SIZE
    with tarfile.open(next(root.glob("usr/src/linux-source-*.tar.xz")), "r|xz") as kernel:
        for member in kernel:
            is_wanted = member.isfile() and member.name.endswith(".c") and member.size <= GENERATED_FROM
            if is_wanted and (content := kernel.extractfile(member)):
                yield "code", content.read().decode(errors="replace")
                if (left := left - member.size) <= 0:
                    break


@contextmanager
def unpacked(packages: Iterable[str]) -> Iterator[Path]:
    """A temporary folder with the files of these Debian packages."""
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run(["apt-get", "-qq", "download", *packages], cwd=scratch, check=True)
        for package in Path(scratch).glob("*.deb"):
            subprocess.run(["dpkg", "-x", package, scratch], check=True)
        yield Path(scratch)


class Corpus:
    """Each form is made on first use, and kept."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def _made(self, name: str, make: Callable[[Path], None]) -> Path:
        target, unfinished = self._folder / name, self._folder / f"{name}.unfinished"
        if not target.exists():
            shutil.rmtree(unfinished, ignore_errors=True)
            unfinished.mkdir(parents=True)
            make(unfinished)
            unfinished.rename(target)
        return target

    def _files(self) -> list[Path]:
        return sorted(self.jsonl().iterdir())

    def jsonl(self) -> Path:
        def make(folder: Path) -> None:
            with unpacked(PACKAGES) as root:
                numbered = list(enumerate(_texts(root)))
            records = [
                {"id": f"{kind}-{n}", "text": text, "source": kind} for n, (kind, text) in numbered if text.strip()
            ]
            random.Random(0).shuffle(records)
            for n in range(FILES):
                with open(folder / f"part-{n:02}.jsonl", "w", encoding="utf-8") as file:
                    file.writelines(json.dumps(record, ensure_ascii=False) + "\n" for record in records[n::FILES])

        return self._made("jsonl", make)

    def parquet(self) -> Path:
        def make(folder: Path) -> None:
            for path in self._files():
                pq.write_table(pa.Table.from_pylist(read_records(path)), folder / f"{path.stem}.parquet", 1000)

        return self._made("parquet", make)

    def zstd(self) -> Path:
        def make(folder: Path) -> None:
            for path in self._files():
                with xopen(folder / f"{path.name}.zst", "wb", threads=0) as file:
                    file.write(path.read_bytes())

        return self._made("zstd", make)

    def tenfold(self) -> Path:
        """Ten copies, each text marked with its copy's number so that dedup keeps it."""

        def make(folder: Path) -> None:
            for path in self._files():
                content = path.read_bytes()
                for copy in range(10):
                    (folder / f"{copy}-{path.name}").write_bytes(
                        content.replace(b'", "text": "', b'", "text": "%d ' % copy)
                    )

        return self._made("tenfold", make)

    def one_file(self) -> Path:
        def make(folder: Path) -> None:
            with open(folder / "all.jsonl", "wb") as file:
                file.writelines(path.read_bytes() for path in sorted(self.tenfold().iterdir()))

        return self._made("one_file", make)

    def distinct_lines(self) -> Path:
        """The documents without any line that has occurred before, so that no sentence or licence is repeated."""

        def make(folder: Path) -> None:
            seen: set[str] = set()
            for path in self._files():
                with open(folder / path.name, "wb") as file:
                    for record in read_records(path):
                        lines = {line.strip(): line for line in record["text"].split("\n")}
                        text = "\n".join(line for key, line in lines.items() if key and key not in seen)
                        seen.update(lines)
                        file.write(orjson.dumps(record | {"text": text}) + b"\n" if text else b"")

        return self._made("distinct_lines", make)

    def tiny(self) -> Path:
        return self._of_texts("tiny", lambda: ["A tiny file."])

    def huge_document(self) -> Path:
        def texts() -> list[str]:
            joined = "".join(record["text"] for path in self._files()[:3] for record in read_records(path))
            return [joined.encode()[:64_000_000].decode(errors="ignore")]

        return self._of_texts("huge_document", texts)

    def short_records(self) -> Path:
        def texts() -> list[str]:
            lines = (line for path in self._files()[:2] for r in read_records(path) for line in r["text"].split("\n\n"))
            return [line for line in lines if line.strip()]

        return self._of_texts("short_records", texts)

    def even_records(self, count: int) -> Path:
        """Each has 90 bytes of text."""

        def texts() -> list[str]:
            rng, words = random.Random(0), "the quick brown fox jumps over a lazy dog near river hills and sea".split()
            return [" ".join(rng.choices(words, k=45)).ljust(90)[:90] for _ in range(count)]

        return self._of_texts(f"even_records-{count}", texts)

    def _of_texts(self, name: str, texts: Callable[[], list[str]]) -> Path:
        def make(folder: Path) -> None:
            (folder / "part.jsonl").write_bytes(b"".join(orjson.dumps({"text": text}) + b"\n" for text in texts()))

        return self._made(name, make)

    def small_files(self) -> Path:
        def make(folder: Path) -> None:
            for n in range(100_000):
                (folder / f"{n // 1000:03}").mkdir(exist_ok=True)
                (folder / f"{n // 1000:03}/{n:06}.jsonl").write_bytes(b'{"text": "File number %d."}\n' % n)

        return self._made("small_files", make)


def read_records(path: Path) -> list[dict[str, str]]:
    with path.open("rb") as lines:
        return [orjson.loads(line) for line in lines]
