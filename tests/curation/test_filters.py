import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from beam_tok import ConfigError, RunError
from beam_tok.curation.steps.language import FilterLanguages
from tests.sources.reading import plan, read
from tests.support import make_texts, run_job, write_jsonl

ENGLISH = "The committee met on Tuesday to discuss the future of the old library, and nothing was decided. " * 3
GERMAN = "Der Ausschuss hat gestern lange über die Zukunft der alten Bibliothek gesprochen und nichts beschlossen. " * 3
MODULE = """
set_ups = []

class Blocklist:
    def __init__(self, words):
        set_ups.append(words)
        self.words = words

    def __call__(self, document):
        return next((f"has_{word}" for word in self.words if word in document["text"]), None)

def is_even(document, field="n"):
    return document[field] % 2 == 0

def fails(document):
    return 1 / 0

def scores(document):
    return 0.5
"""


@pytest.fixture
def own_filters(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    (tmp_path / "own_filters.py").write_text(MODULE)
    yield tmp_path / "own_filters.py"
    sys.modules.pop("own_filters", None)


def test_length_counts_characters_and_includes_its_bounds(run, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["é" * n for n in range(1, 7)])
    output = run(path, filter={"min_chars": 3, "max_chars": 5})
    assert output.texts() == ["ééé", "éééé", "ééééé"]
    assert output.totals["dropped"] == {"too_long": 1, "too_short": 2}


def test_a_source_overrides_only_the_keys_that_it_sets(run, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["a", "abc", "abcdefgh"])
    sources = [{"name": "shared", "path": path}, {"name": "own", "path": path, "filter": {"min_chars": 0}}]
    assert run(sources, filter={"min_chars": 2, "max_chars": 5}).texts() == ["abc", "a", "abc"]


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"languages": ["en"]}, [0, 3]),
        ({"languages": ["EN"], "language_threshold": 0.3}, [0, 2, 3]),
        ({"languages": ["en", "german"], "language_threshold": 1}, [0, 1, 2, 3]),
    ],
)
def test_language(run, tmp_path, settings, kept):
    texts = [ENGLISH, GERMAN, ENGLISH + GERMAN, f"\x00\x9f\U0010ffff {ENGLISH}", "12345"]
    output = run(write_jsonl(tmp_path / "a.jsonl", texts), filter=settings)
    assert output.texts() == [texts[n] for n in kept]
    assert output.totals["dropped"] == {"language": len(texts) - len(kept)}


@pytest.mark.parametrize(("language", "kept"), [("no", [0, 1]), ("Norwegian", [0, 1]), ("nb", [0]), ("nn", [1])])
def test_norwegian_has_two_written_forms(language, kept):
    texts = [
        "Jeg vet ikke hva de skal gjøre med det gamle biblioteket, men noen mener at det ikke bør rives ennå. " * 3,
        "Eg veit ikkje kva dei skal gjere med det gamle biblioteket, men nokon meiner at det ikkje bør rivast. " * 3,
        ENGLISH,
    ]
    judge = FilterLanguages(keep=language, threshold=0.8).load({})
    (dropped,) = judge(pa.table({"text": pa.array(texts, pa.large_string())})).drops.values()
    assert [n for n in range(3) if not dropped[n]] == kept


@pytest.mark.parametrize("language", ["ee", "tw", "ossetian", "xxx"])
def test_a_language_that_is_never_detected_is_refused(language):
    with pytest.raises(ConfigError, match="no language that the detector knows"):
        FilterLanguages(keep=language, threshold=0.8).pack_files(None)


def test_an_unknown_language_or_a_missing_extra_stops_the_launch(run, tmp_path, monkeypatch):
    path = write_jsonl(tmp_path / "a.jsonl", [ENGLISH])
    with pytest.raises(ConfigError, match=r'"englsh".*Did you mean "english"'):
        run(path, filter={"languages": ["englsh"]})
    monkeypatch.setitem(sys.modules, "pycld2", None)
    with pytest.raises(ConfigError, match='needs the "language" extra'):
        run(path, filter={"languages": ["en"]})


@pytest.mark.parametrize(
    ("where", "kept"),
    [
        ("score >= 3", "bc"),
        (["score > 1", "score < 3.5"], "ab"),
        ("meta.lang in [de, no]", "bc"),
        ("meta.lang not in [de]", "ac"),
        ("meta.lang != 'en'", "bc"),
        ("ok == true", "a"),
        ("score >= 0.003k", "bc"),
        ("score < 300%", "a"),
    ],
)
def test_conditions_on_columns(run, tmp_path, where, kept):
    records = [
        {"text": "a", "score": 2, "meta": {"lang": "en"}, "ok": True},
        {"text": "b", "score": 3, "meta": {"lang": "de"}, "ok": False},
        {"text": "c", "score": 3.5, "meta": {"lang": "no"}},
        {"text": "d", "score": None},
    ]
    output = run(write_jsonl(tmp_path / "a.jsonl", records), filter={"where": where})
    assert output.texts() == list(kept)
    assert sum(output.totals["dropped"].values()) == 4 - len(kept)
    assert all(reason.startswith("where_") for reason in output.totals["dropped"])
    assert len(pq.read_schema(output.shards()[0])) == 6


@pytest.mark.parametrize("where", ["words > ten", "words >= '1k'", "words != 1kk", "words >= 2024-01"])
def test_numbers_are_not_compared_with_text_by_accident(run, tmp_path, where):
    with pytest.raises(ConfigError, match='"words", which holds numbers, with the text'):
        run(write_jsonl(tmp_path / "a.jsonl", [{"text": "a", "words": 5}]), filter={"where": where})


@pytest.mark.parametrize("where", ["model == 7b", "model in [7b, 1k]"])
@pytest.mark.parametrize("in_folders", [False, True])
def test_a_number_is_not_compared_with_a_column_of_text(tmp_path, where, in_folders):
    for model in ("7b", "13b"):
        folder, fields = (f"model={model}", {}) if in_folders else (model, {"model": model})
        write_jsonl(tmp_path / folder / "a.jsonl", [{"text": model, **fields}])
    with pytest.raises(ConfigError, match="holds text, such as '13b'") as refusal:
        plan(tmp_path, filter={"where": [where]}, on_bad_record="skip")
    advised = str(refusal.value).rpartition("write: ")[2]
    assert run_job(tmp_path, tmp_path / "out", filter={"where": [advised]}).texts() == ["7b"]


def test_a_rare_word_among_numbers_is_a_bad_record(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "a", "n": n} for n in ("1", 2, "n/a")])
    assert read(path, filter={"where": "n > 0"}, on_bad_record="skip").counts["dropped_wrong_type"] == 1


def test_own_filters_name_their_reasons_and_set_up_once(own_filters, run, tmp_path):
    records = [{"text": text, "n": n} for n, text in enumerate(["fine", "odd", "spam", "ham", "eggs"] * 4)]
    path = write_jsonl(tmp_path / "a.jsonl", records)
    custom = [{"path": "own_filters.Blocklist", "args": {"words": ["spam", "ham"]}}, "own_filters:is_even"]
    sources = [{"name": name, "path": path, "keep_columns": ["n"]} for name in "ab"]
    output = run(sources, filter={"custom": custom}, save_dropped=True, block_size=20, workers=2)
    assert output.totals["dropped"] == {"has_ham": 8, "has_spam": 8, "is_even": 12}
    assert sys.modules["own_filters"].set_ups == [["spam", "ham"]]
    dropped = pq.read_table(output.path / "dropped").to_pylist()
    assert len(dropped) == 28
    assert {(row["text"], row["reason"]) for row in dropped if row["n"] < 4} == {
        ("odd", "is_even"),
        ("spam", "has_spam"),
        ("ham", "has_ham"),
    }


@pytest.mark.parametrize(
    ("custom", "error", "message"),
    [
        ("own_filters.absent", ConfigError, "Can't import the filter"),
        ({"path": "own_filters.is_even", "args": {"feld": 1}}, ConfigError, "doesn't fit its args"),
        ("own_filters.fails", RunError, 'on document "a-0" .* raised ZeroDivisionError'),
        ("own_filters.scores", RunError, "returned 0.5. Return True or None to keep"),
    ],
)
def test_a_broken_filter_is_named(own_filters, run, tmp_path, custom, error, message):
    with pytest.raises(error, match=message):
        run(write_jsonl(tmp_path / "a.jsonl", make_texts(2)), filter={"custom": custom})


def test_a_run_does_not_resume_with_a_changed_filter(own_filters, run, tmp_path):
    source = {"path": write_jsonl(tmp_path / "a.jsonl", [{"text": "a", "n": 2}]), "keep_columns": "n"}
    output = run(source, filter={"custom": "own_filters.is_even"})
    own_filters.write_text(MODULE.replace("% 2 ==", "% 20 =="))
    with pytest.raises(ConfigError, match=r"the code of the filter own_filters\.is_even"):
        run(source, filter={"custom": "own_filters.is_even"}, output=output.path)


def test_when_everything_is_filtered_out_the_run_says_so(run, tmp_path):
    with pytest.raises(RunError, match="No document is left to write: 3 were read; dropped: 3 too_short"):
        run(write_jsonl(tmp_path / "a.jsonl", make_texts(3)), filter={"min_chars": 9999}, output=tmp_path / "out")
    assert not (tmp_path / "out" / "manifest.json").exists()
