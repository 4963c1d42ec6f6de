"""Write the standard library's text as a small crawl and as conversations, to try those formats offline.

python pipelines/sample_formats.py out/stdlib out/formats    # after sample_corpus.py
"""

import ast
import gzip
import html
import json
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path

PAGE = """<!doctype html><meta charset="utf-8"><title>{title}</title>
<nav><a href="/">Home</a> <a href="/search">Search</a> <a href="/login">Log in</a></nav>
<main>{body}</main>
<footer>This site uses cookies. <a href="/privacy">Privacy policy</a></footer>"""


def documents(path: Path) -> list[tuple[str, str]]:
    return [(record["id"], record["text"]) for record in map(json.loads, path.read_text().splitlines())]


def response(url: str, status: str, text: str) -> bytes:
    paragraphs = "".join(f"<p>{html.escape(paragraph)}</p>" for paragraph in text.split("\n\n"))
    page = PAGE.format(title=html.escape(url), body=paragraphs)
    content = f"HTTP/1.1 {status}\r\nContent-Type: text/html; charset=utf-8\r\n\r\n{page}".encode()
    header = (
        f"WARC/1.0\r\nWARC-Type: response\r\nWARC-Record-ID: <{uuid.uuid5(uuid.NAMESPACE_URL, url).urn}>\r\n"
        f"WARC-Date: 2024-01-01T00:00:00Z\r\nWARC-Target-URI: {url}\r\n"
        f"Content-Type: application/http; msgtype=response\r\nContent-Length: {len(content)}\r\n\r\n"
    )
    return gzip.compress(header.encode() + content + b"\r\n\r\n", mtime=0)


def crawl(prose: list[tuple[str, str]]) -> Iterator[bytes]:
    """Yield the WARC records. As on the web, some links are dead, and some pages have a mirror that adds a line."""
    for number, (name, text) in enumerate(document for document in prose if len(document[1]) > 300):
        yield response(f"https://docs.example/{name}", "200 OK", text)
        if number % 10 == 0:
            yield response(f"https://mirror.example/{name}", "200 OK", f"{text}\n\nThis is a mirror.")
        if number % 25 == 0:
            yield response(f"https://docs.example/old/{name}", "404 Not Found", "There is no such page.")


def conversations(code: list[tuple[str, str]]) -> Iterator[str]:
    for name, source in code:
        for node in ast.parse(source).body:
            if isinstance(node, ast.FunctionDef) and (answer := ast.get_docstring(node)):
                turns = {"user": f"What does {node.name} in {name} do?", "assistant": answer}
                yield json.dumps({"messages": [{"role": role, "content": text} for role, text in turns.items()]}) + "\n"


if __name__ == "__main__":
    corpus, folder = map(Path, sys.argv[1:])
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "crawl.warc.gz").write_bytes(b"".join(crawl(documents(corpus / "prose.jsonl"))))
    (folder / "chat.jsonl").write_text("".join(conversations(documents(corpus / "code.jsonl"))))
