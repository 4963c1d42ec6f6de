"""Each page of the manual runs as it is printed. The guides also give what they say that they do."""

import pytest

from tests.manual import PAGES, SHELLS, examples_to_run, run_page
from tests.support import Output


def check_crawl(out):
    dropped = Output(out / "crawl").totals["dropped"]
    assert dropped["http_failed"] and dropped["near_duplicate"] and dropped["gopher_quality_short_doc"]


def check_languages(out):
    written = {document.id for document in Output(out / "languages").documents()}
    assert {id.partition("/")[0] for id in written} == {"de", "en", "fr", "zh"} and len(written) == 9
    assert Output(out / "balanced").totals["documents_repeated"]


def check_quality(out):
    quarter, half = ({document.id for document in Output(out / name).documents()} for name in ("quality", "half"))
    assert quarter < half and len(half) == pytest.approx(2 * len(quarter), abs=2)


def check_code(out):
    assert Output(out / "code").totals["dropped"]["code_generated"]
    assert any(49152 in document.ids for document in Output(out / "code").documents())  # <fim_prefix>


def check_fine_tuning(out):
    assert 0 < Output(out / "chat").totals["tokens_with_loss"] < Output(out / "chat").totals["tokens"]
    assert (out / "chat-model/model.safetensors").exists()


def check_training(out):
    assert Output(out / "mix").rows("validation") and (out / "megatron/blend.json").exists()


CHECKS = {
    "docs/guides/crawl.md": check_crawl,
    "docs/guides/languages.md": check_languages,
    "docs/guides/quality.md": check_quality,
    "docs/guides/code.md": check_code,
    "docs/guides/fine-tuning.md": check_fine_tuning,
    "docs/guides/training.md": check_training,
}


def has_code(page):
    return any(example.language in (*SHELLS, "python", "sql") for example in examples_to_run(page))


# test_install.py runs the README, after a real install.
@pytest.mark.parametrize("page", [page for page in PAGES if page != "README.md" and has_code(page)])
def test_a_page_runs(page, tmp_path):
    run_page(page, tmp_path)
    if page in CHECKS:
        CHECKS[page](tmp_path / "out")
