"""The corpus step that docs/architecture.md shows."""

import re
import sys
import types

from beam_tok.pipeline.steps import STEPS
from tests.support import ROOT, write_jsonl


def test_the_example_is_a_whole_step_with_one_line_in_the_list(run, tmp_path, monkeypatch):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/architecture.md").read_text(encoding="utf-8"), re.S)
    name, path = re.search(r'"(\w+)": "([\w.]+)"', code).groups()
    module = types.ModuleType(path.rpartition(".")[0])
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setitem(STEPS, name, path)
    exec(code, vars(module))
    records = [{"id": str(n), "text": f"Page {n}. " * 30, "site": f"{n if n % 3 else 0}.org"} for n in range(30)]
    output = run(write_jsonl(tmp_path / "a.jsonl", records), curate=[{name: {"column": "site"}}], block_size="2kB")
    assert [document.id for document in output.documents()] == [str(n) for n in range(0, 30, 3)]
    assert output.totals["dropped"] == {"rare_value": 20}
