import fasttext
import pyarrow as pa
import pytest

from beam_tok import languages
from beam_tok.block import ROW
from beam_tok.config.values import Condition
from beam_tok.curation.step import field_column
from beam_tok.curation.steps.language import FilterLanguages, Language
from beam_tok.curation.steps.where import only_when
from beam_tok.errors import ConfigError
from tests.curation.language_texts import LIKE_GLOTLID, LIKE_LID_176, TEXTS, train
from tests.curation.launching import LocalLaunch, loaded, table_of

ENGLISH, GERMAN = TEXTS["en"], TEXTS["de"]
MENU = "Home\nAbout us\nContact the editors\nSign up for our newsletter\nRead the latest news from around the world\n"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    kinds = {"glotlid": LIKE_GLOTLID, "lid.176": LIKE_LID_176}
    return {"cld2": None} | {name: train(folder / f"{name}.bin", labels) for name, labels in kinds.items()}


@pytest.fixture
def judge(tmp_path):
    return lambda texts, kind=Language, **settings: loaded(kind(**settings), tmp_path)(table_of({"text": texts}))


def kept(outcome):
    return [row for row, is_dropped in enumerate(outcome.drops["language"]) if not is_dropped]


@pytest.mark.parametrize("detector", ["cld2", "glotlid", "lid.176"])
@pytest.mark.parametrize("times", [1, 200])
def test_every_detector_gives_the_same_labels(judge, models, detector, times):
    outcome = judge([text * times for text in TEXTS.values()], model=models[detector])
    assert outcome.columns["language"].to_pylist() == list(TEXTS)
    assert all(0.8 < score <= 1 for score in outcome.columns["language_score"].to_pylist())
    assert kept(outcome) == list(range(len(TEXTS)))
    assert (languages.GLOTLID_SCORE in outcome.columns) == (detector == "glotlid")


@pytest.mark.parametrize(
    ("keep", "rows"),
    [("deu_Latn, English", [0, 1]), ("zh", [2, 3]), ("zh-tw", [3]), ("Simplified Chinese", [2]), ("srp_Latn", [5])],
)
def test_keep_takes_any_spelling(judge, models, keep, rows):
    for model in models.values():
        assert kept(judge(list(TEXTS.values()), keep=keep, model=model)) == rows


def test_a_models_score_is_the_librarys(judge, models):
    text = GERMAN + ENGLISH[:90]
    (label,), (probability,) = fasttext.load_model(str(models["glotlid"])).predict(text)
    outcome = judge([text, GERMAN], model=models["glotlid"], threshold=probability + 1e-6)
    assert (label, outcome.columns["language_score"][0].as_py()) == ("__label__deu_Latn", probability)
    assert kept(outcome) == [1]


def test_text_without_a_language_is_labelled_so_and_stays_unless_keep_is_set(judge):
    texts = ["12345 " * 5000, "?", f"\x00\x9f\U0010ffff {ENGLISH}" * 30]
    outcome = judge(texts)
    assert outcome.columns["language"].to_pylist() == ["und", "und", "en"]
    assert outcome.columns["language_score"].to_pylist() == [0, 0, 1]
    assert [kept(outcome), kept(judge(texts, keep="en")), kept(judge(texts, keep="und"))] == [[0, 1, 2], [2], [0, 1]]


@pytest.mark.parametrize("size", [1, 4, 20, 150])
def test_a_menu_in_another_language_does_not_decide(judge, models, size):
    pages = [MENU * size + GERMAN * 2 * size, MENU * size + GERMAN * 3 * size + MENU * size]
    for model in models.values():
        assert judge(pages, model=model).columns["language"].to_pylist() == ["de", "de"]


def test_the_filter_measures_shares_wherever_the_languages_lie(judge):
    """The sentences are about as long, so these are 70% and 90% English, in one piece or in up to ten."""
    mostly = [(ENGLISH * (70 // n) + GERMAN * (30 // n)) * n for n in (1, 2, 5, 10)] + [(ENGLISH * 7 + GERMAN * 3) * 6]
    nearly_all = [ENGLISH * before + GERMAN * 10 + ENGLISH * (90 - before) for before in range(0, 91, 10)]
    outcome = judge(mostly + nearly_all, FilterLanguages, keep="en", threshold=0.8)
    assert kept(outcome) == list(range(len(mostly), len(mostly) + len(nearly_all)))
    assert outcome.explain("language", 0).note.endswith("% de; wanted: 80% en")
    assert kept(judge(nearly_all, FilterLanguages, keep="en", threshold=0.99)) == []


def test_the_step_judges_the_main_language_and_the_filter_all_listed_ones(judge):
    texts = [ENGLISH * 6 + GERMAN * 4]
    assert kept(judge(texts, keep="en")) == [0] == kept(judge(texts, FilterLanguages, keep="en, de", threshold=0.9))
    assert kept(judge(texts, keep="de")) == [] == kept(judge(texts, keep="en, de", threshold=0.9))


@pytest.mark.parametrize(
    ("detector", "name", "message"),
    [
        ("cld2", "arz", "no language that the detector knows. That name means Egyptian Arabic.*GlotLID"),
        ("cld2", "hin_Latn", r"means Hindi \(Latin\)"),
        ("cld2", "Germn", 'Did you mean "german"'),
        ("glotlid", "fr", r"no language that the model .*glotlid\.bin knows"),
        ("glotlid", "Python", "Use a code such as en"),
    ],
)
def test_a_language_that_the_detector_cannot_find_stops_the_launch(models, detector, name, message):
    with pytest.raises(ConfigError, match=f'language.keep has "{name}".*{message}'):
        Language(keep=["de", name], model=models[detector]).pack_files(LocalLaunch())


def test_a_model_of_something_else_stops_the_launch(tmp_path):
    model = train(tmp_path / "quality.bin", dict(zip(TEXTS, ["good", "poor", "bad"] * 2, strict=True)), epoch=1)
    with pytest.raises(ConfigError, match=r"are no languages \(found: bad, good, poor\)"):
        Language(model=model).pack_files(LocalLaunch())


def test_a_document_that_is_skipped_keeps_its_records_language(models, tmp_path):
    step = Language(model=models["glotlid"], when="language == unknown")
    documents = table_of({"text": [GERMAN] * 2, field_column("language"): ["und", "fra"]})
    judge = only_when(list(map(Condition.parse, step.when)), loaded(step, tmp_path))
    columns = judge(documents.append_column(ROW, pa.array([0, 1]))).columns
    assert columns["language"].to_pylist() == ["de", "fra"]
    assert columns[languages.GLOTLID_SCORE].is_valid().to_pylist() == [True, False]
