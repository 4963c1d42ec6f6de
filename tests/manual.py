"""Reads the manual's pages, and runs their examples as they are printed.

A page's blocks are taken in order, in a folder that is set up like a clone after `make sample`:

- A `bash`, `sh`, `python` or `sql` block runs in a process of its own. Lines that install something are skipped, but
  a page that installs torch or the `score` extra runs in an environment that has them, with tiny models.
- A `yaml` or `python` block that starts with `# NAME.yaml` or `# NAME.py` is saved under that name.
- An `output` block shows what the block before it prints. Its words are compared, and its numbers are not.

A reference page also finds data/web, the config job.yaml, and that config's finished output, out/corpus.

A block that can't run like that has one of these comments on the line above it:

    <!-- not run: needs a Flink cluster -->
    <!-- run by tests/slow/test_slurm.py -->
"""

import contextlib
import functools
import os
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

from tests.services.environments import scoring_environment
from tests.support import ROOT, TOKENIZERS, cli, make_texts, tokenizer_folder, write_jsonl

PAGES = ["README.md", *sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob("docs/**/*.md"))]
SHELLS = ("bash", "sh")

_MARK = re.compile(r"<!-- (?:not run: (?P<reason>.+)|run by (?P<test>\S+)) -->\s*")
_FILE_NAME = re.compile(r"# ([\w/-]+\.(?:yaml|py))\b")
_SETUP = re.compile(r"^(make|pip|source) .*", re.M)  # CI runs the make targets, and has installed the packages
_NEEDS_TORCH = re.compile(r"^pip install .*\b(torch|score)\b", re.M)
_WRITES_CORPUS = re.compile(r"""(output["']?[:=] ?|--output[ =])["']?out/corpus(?![\w-])""")
_JOB = """
output: out/corpus
sources: [{name: web, path: data/web, keep_columns: [url]}]
tokenizer: openai-community/gpt2
validation: {fraction: 0.1}
save_documents: true
save_dropped: true
"""
_SMALL_MODELS = """
import sys, transformers
from tests.slow.scoring.models import tiny

tiny(f"{sys.argv[1]}/HuggingFaceFW/fineweb-edu-classifier", bias=2.5)
chat = f"{sys.argv[1]}/HuggingFaceTB/SmolLM2-135M-Instruct"
sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=49152, **sizes)).save_pretrained(chat)
"""


@dataclass(frozen=True)
class Example:
    place: str
    heading: str
    language: str  # empty for a block that is only indented, or whose fence names none
    code: str
    not_run: str | None  # the reason
    run_by: str | None  # the test file that runs it, in place of test_manual.py

    @property
    def file_name(self):
        named = self.language in ("yaml", "python") and _FILE_NAME.match(self.code)
        return named[1] if named else None


@functools.cache
def _tokens(page):
    return MarkdownIt("commonmark").enable("table").parse((ROOT / page).read_text(encoding="utf-8"))


def _inline(page, kind):
    return [child for token in _tokens(page) for child in token.children or () if child.type == kind]


def links_in(page):
    return [each.attrs["href"] for each in _inline(page, "link_open")] + [
        each.attrs["src"] for each in _inline(page, "image")
    ]


def code_spans_in(page):
    return [each.content for each in _inline(page, "code_inline")]


def anchors_in(page):
    tokens = _tokens(page)
    headings = [tokens[n + 1].content for n, token in enumerate(tokens) if token.type == "heading_open"]
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def examples_in(page):
    tokens, heading = _tokens(page), ""
    for n, token in enumerate(tokens):
        if token.type == "heading_open":
            heading = tokens[n + 1].content
        elif token.type in ("fence", "code_block"):
            mark = _MARK.fullmatch(tokens[n - 1].content)
            reason, test = mark.groups() if mark else (None, None)
            yield Example(f"{page} line {token.map[0] + 1}", heading, token.info, token.content, reason, test)


def examples_to_run(page, also=None):
    return [each for each in examples_in(page) if not each.not_run and each.run_by in (None, also)]


def run_page(page, folder, *, python=None, also=None):
    """Run a page's examples in an empty folder.

    `python` is that of an environment with the package installed. `also` is a test file, whose marked examples run too.
    """
    examples = examples_to_run(page, also)
    needs_torch = any(_NEEDS_TORCH.search(each.code) for each in examples)
    _set_up_clone(folder, _small_models() if needs_torch else _tokenizers())
    if page.count("/") == 1:
        _add_job(folder, "\n".join(each.code for each in examples))
    env = {"PYTHONPATH": "" if python else str(ROOT), "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "COLUMNS": "160"}
    python = python or (scoring_environment() if needs_torch else Path(sys.executable))
    env |= {"PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}", "PYTHONDONTWRITEBYTECODE": ""}
    printed = ""
    for example in examples:
        if example.file_name:
            (folder / example.file_name).write_text(example.code, encoding="utf-8")
        elif example.language == "output":
            missing = _words(example.code) - _words(printed)
            assert not missing, f"{example.place} shows {sorted(missing)}, but the command printed:\n{printed}"
        elif command := _command(example, python, folder):
            done = subprocess.run(command, cwd=folder, env=os.environ | env, capture_output=True, text=True)
            printed = done.stdout + done.stderr
            assert done.returncode == 0, f"{example.place} failed:\n{printed[-4000:]}"


def _command(example, python, folder):
    if example.language in SHELLS:
        # The environment with torch has the package only on its path.
        alias = "" if python.with_name("beam-tok").exists() else 'beam-tok() { python -m beam_tok "$@"; }\n'
        return ["bash", "-euc", alias + _SETUP.sub("", example.code)]
    if example.language == "python":
        (folder / "example.py").write_text(example.code, encoding="utf-8")
        return [python, "example.py"]
    if example.language == "sql":
        return [python, "-c", "import duckdb, sys; duckdb.sql(sys.argv[1]).show()", example.code]
    return None


def _words(text):
    """Numbers are left out, since the sample is the standard library of whichever Python runs it."""
    return set(re.findall(r"[^\W\d]{3,}", text))


def _set_up_clone(folder, models):
    shutil.copytree(_sample(), folder / "out")
    for name in ("pipelines", "configs"):
        (folder / name).symlink_to(ROOT / name)
    for name, model in models.items():  # a folder is preferred to the Hub's repository of the same name
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).symlink_to(model)


def _add_job(folder, code):
    """Give a reference page the input, the config and the finished output that its examples take for granted."""
    for part in range(2):
        texts = enumerate(make_texts(100, seed=part), 100 * part)
        records = [{"id": f"doc-{n}", "text": text, "url": f"https://site{n % 5}.example/{n}"} for n, text in texts]
        write_jsonl(folder / f"data/web/{part}.jsonl", records)
    (folder / "job.yaml").write_text(_JOB)
    if "out/corpus" in code and not _WRITES_CORPUS.search(code):
        with contextlib.chdir(folder):
            assert cli("run", "job.yaml", "--workers=1").status == 0


@functools.cache
def _shared():
    """A folder for what all pages of one test process share."""
    return tempfile.TemporaryDirectory(prefix="manual-")


@functools.cache
def _sample():
    out = Path(_shared().name, "out")
    for script, *folders in (["sample_corpus.py", "stdlib"], ["sample_formats.py", "stdlib", "formats"]):
        subprocess.run([sys.executable, ROOT / "pipelines" / script, *(out / name for name in folders)], check=True)
    return out


def _tokenizers():
    return {name: tokenizer_folder(key) for key, name in TOKENIZERS.items()}


@functools.cache
def _small_models():
    """Tiny models with random weights, under the names of the real ones that the guides use."""
    hub = Path(_shared().name, "hub")
    shutil.copytree(tokenizer_folder("smollm2"), hub / TOKENIZERS["smollm2"])
    tokenizer_folder("bert")
    env = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONDONTWRITEBYTECODE": ""}
    subprocess.run([scoring_environment(), "-c", _SMALL_MODELS, hub], env=env, check=True)
    return _tokenizers() | {model.relative_to(hub).as_posix(): model for model in hub.glob("*/*")}
