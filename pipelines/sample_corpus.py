"""Write real text that every Python user has: the prose and the source of their standard library.

python pipelines/sample_corpus.py out/stdlib
"""

import ast
import json
import sys
import sysconfig
import tokenize
from collections.abc import Iterable, Iterator
from pathlib import Path

LEFT_OUT = {"site-packages", "dist-packages", "test", "tests", "idle_test", "lib2to3", "encodings", "pydoc_data"}


def modules() -> Iterator[tuple[str, str]]:
    library = Path(sysconfig.get_path("stdlib"))
    for path in sorted(library.rglob("*.py")):
        name = path.relative_to(library)
        if not LEFT_OUT & set(name.parts) and not name.name.startswith("_sysconfigdata"):
            with tokenize.open(path) as source:
                yield name.as_posix(), source.read()


def prose(code: Iterable[tuple[str, str]]) -> Iterator[tuple[str, str]]:
    from pydoc_data.topics import topics

    yield from ((f"reference/{topic}", text) for topic, text in sorted(topics.items()))
    yield from ((name, ast.get_docstring(ast.parse(text)) or "") for name, text in code)


def write(path: Path, documents: Iterable[tuple[str, str]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"id": name, "text": text}) + "\n" for name, text in documents))


if __name__ == "__main__":
    folder, code = Path(sys.argv[1]), list(modules())
    write(folder / "code.jsonl", code)
    write(folder / "prose.jsonl", prose(code))
