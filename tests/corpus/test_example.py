"""The steps that docs/architecture.md shows. Each is a whole step, with one line in the list."""

import re
import sys
import types

from beam_tok.pipeline.steps import STEPS
from tests.support import ROOT, write_jsonl


def add_example(name, monkeypatch):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/architecture.md").read_text(encoding="utf-8"), re.S)
    (code,) = (example for example in examples if f'name = "{name}"' in example)
    path = re.search(rf'"{name}": "([\w.]+)"', code)[1]
    module = types.ModuleType(path.rpartition(".")[0])
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setitem(STEPS, name, path)
    exec(code, vars(module))


def test_the_document_step_and_the_corpus_step_run(run, tmp_path, monkeypatch):
    add_example("min_lines", monkeypatch)
    add_example("rare_values", monkeypatch)
    records = [{"id": str(n), "text": f"Page {n}.\n" * 30, "site": f"{n if n % 3 else 0}.org"} for n in range(30)]
    records.append({"id": "short", "text": "One line,\nand another.", "site": "0.org"})
    curate = ["min_lines", {"rare_values": {"column": "site"}}]
    output = run(write_jsonl(tmp_path / "a.jsonl", records), curate=curate, block_size="2kB")
    assert [document.id for document in output.documents()] == [str(n) for n in range(0, 30, 3)]
    assert output.totals["dropped"] == {"too_few_lines": 1, "rare_value": 20}
