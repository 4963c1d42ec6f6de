"""The report in headless Chromium, served from this machine."""

import functools
import html
import http.server
import os
import re
import shutil
import subprocess
import threading

import pytest

import beam_tok
from tests.support import make_texts, run_job, write_jsonl
from tests.tools.report.pages import HOSTILE_RECORDS, HOSTILE_TEXTS, Page

OFF_THE_NETWORK = [
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
HOSTILE_COLUMN = "</h3><img src=/fetched>"
MEASURE = """<script>
const sizes = (selector, side) => [...document.querySelectorAll(selector)].map(e => e.getBoundingClientRect()[side]);
const colours = new Set([...document.querySelectorAll(".tokens span")].map(e => getComputedStyle(e).backgroundColor));
const root = document.documentElement;
const [first, second] = sizes("#sources .bar i", "width");
document.title = [first / second, Math.max(...sizes(".stack i", "height")), colours.size,
    root.scrollWidth - root.clientWidth].join(" ");
</script>"""


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    folder = tmp_path_factory.mktemp("browser")
    columns = [{"url": f"http://{'long-name.' * 20}example/{n}", HOSTILE_COLUMN: n**9 / 7} for n in range(12)]
    notes = [own | {"text": text} for own, text in zip(columns, make_texts(12, words=(5, 40)), strict=True)]
    sources = [
        {"name": "notes", "path": write_jsonl(folder / "notes.jsonl", notes), "keep_columns": list(columns[0])},
        {"name": "hostile", "path": write_jsonl(folder / "hostile.jsonl", HOSTILE_RECORDS)},
    ]
    return run_job(sources, folder / "out")


@pytest.fixture(scope="module")
def report(output):
    beam_tok.write_report(output.path, output.path / "report.html")
    return (output.path / "report.html").read_text(encoding="utf-8")


@pytest.fixture
def browse(tmp_path):
    """`browse(html)` returns the page as the browser built it, and the paths that it asked for."""
    browser = shutil.which("chromium") or pytest.fail("Install chromium, and put it on PATH.")
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path))
    threading.Thread(target=server.serve_forever, daemon=True).start()

    def load(page, width=1200):
        (tmp_path / "page.html").write_text(page, encoding="utf-8")
        as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
        flags = ["--headless", "--disable-gpu", f"--user-data-dir={tmp_path / 'profile'}", f"--window-size={width},900"]
        url = f"http://127.0.0.1:{server.server_port}/page.html"
        command = [browser, *flags, *OFF_THE_NETWORK, *as_root, "--dump-dom", url]
        return Page(subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode()), requests

    yield load
    server.shutdown()
    server.server_close()


def without_policy(report):
    page, removed = re.subn(r'<meta http-equiv="Content-Security-Policy"[^>]*>', "", report)
    assert removed == 1
    return page


def with_raw_ids(report):
    return re.sub(r'(?<=<bdi class="id">).*?(?=</bdi>)', lambda match: html.unescape(match[0]), report)


def test_escaping_alone_keeps_text_and_ids_inert(browse, report):
    page, requests = browse(without_policy(report))
    page.assert_is_inert()
    assert (page.words("title"), requests) == ("out: corpus report", ["/page.html"])
    assert HOSTILE_COLUMN in page.text["scores"]
    assert page.pieces[-3:] == HOSTILE_TEXTS
    assert page.ids[-3:] == [record["id"] for record in HOSTILE_RECORDS]


def test_the_policy_alone_stops_scripts_and_requests(browse, report):
    page, requests = browse(with_raw_ids(report))
    assert (page.words("title"), requests) == ("out: corpus report", ["/page.html"])


def test_without_both_the_hostile_ids_would_act(browse, report):
    page, requests = browse(without_policy(with_raw_ids(report)))
    assert page.words("title").startswith("taken")
    assert "/fetched" in requests


@pytest.mark.parametrize("width", [1200, 500])
def test_bars_are_drawn_to_scale_and_the_page_fits_its_window(browse, report, output, width):
    page, _ = browse(without_policy(report) + MEASURE, width)
    ratio, tallest, colours, overflow = map(float, page.words("title").split())
    sources = output.manifest["sources"]
    assert ratio == pytest.approx(sources["notes"]["tokens"] / sources["hostile"]["tokens"], rel=0.02)
    assert tallest > 50
    assert (colours, overflow) == (5, 0)  # two shades for each source, and EOS


@pytest.mark.parametrize("width", [1200, 500])
def test_a_preview_is_inert_and_fits_its_window(browse, tmp_path, width):
    data = write_jsonl(tmp_path / "in.jsonl", [*HOSTILE_RECORDS, "x" * 5000 + "  y"])
    settings = {"normalize": {"collapse_whitespace": True}, "filter": {"min_chars": 999}}
    beam_tok.preview_run(settings, input=data, to=tmp_path / "preview.html", examples=5)
    preview = without_policy((tmp_path / "preview.html").read_text(encoding="utf-8"))
    overflow = '[...document.querySelectorAll("html, section")].some(e => e.scrollWidth > e.clientWidth)'
    page, requests = browse(f'{preview}<script>document.title += " " + {overflow}</script>', width)
    assert (page.words("title"), requests) == ("beam-tok preview false", ["/page.html"])
    assert all(text in page.text["examples-1"] for text in HOSTILE_TEXTS)
