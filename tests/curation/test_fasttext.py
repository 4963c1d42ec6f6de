import random
import struct

import fasttext
import pyarrow as pa
import pytest
from pydantic import ValidationError

from beam_tok.curation.fasttext_model import Classifier, model_labels
from beam_tok.curation.steps.fasttext import FastText
from beam_tok.errors import ConfigError, RunError
from tests.curation.launching import LocalLaunch, loaded, reasons_of, table_of

WORDS = {
    "hq": "theorem proof lemma river history chapter".split(),
    "lq": "click buy cheap winner casino free".split(),
    "1": "eins zwei drei vier fünf sechs".split(),
}
GOOD, BAD = " ".join(WORDS["hq"]), " ".join(WORDS["lq"])
TRAINING = {"dim": 8, "bucket": 500, "thread": 1, "verbose": 0}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("models"), random.Random(0)
    lines = [f"__label__{label} {' '.join(rng.choices(WORDS[label], k=8))}\n" for label in [*WORDS] * 300]
    (folder / "train.txt").write_text("".join(lines), encoding="utf-8")
    for loss in ("hs", "ova", "softmax"):
        model = fasttext.train_supervised(str(folder / "train.txt"), loss=loss, wordNgrams=2, epoch=30, **TRAINING)
        model.save_model(str(folder / f"{loss}.bin"))
    model.quantize(qnorm=True, cutoff=300)
    model.save_model(str(folder / "softmax.ftz"))
    vectors = fasttext.train_unsupervised(str(folder / "train.txt"), epoch=1, **TRAINING)
    vectors.save_model(str(folder / "vectors.bin"))
    return folder


@pytest.fixture
def judge(models, tmp_path):
    def outcome(texts, model="softmax.bin", label="hq", **settings):
        return loaded(FastText(model=models / model, label=label, **settings), tmp_path)(table_of({"text": texts}))

    return outcome


@pytest.fixture
def scores(judge):
    return lambda texts, **settings: judge(texts, column="score", **settings).columns["score"].to_pylist()


@pytest.mark.parametrize("name", ["softmax.bin", "softmax.ftz", "hs.bin", "ova.bin"])
def test_scores_are_the_librarys(models, scores, name):
    texts = [GOOD, BAD, "proof casino", "unknown 語", ""]
    model = fasttext.load_model(str(models / name))
    expected = [min(dict(zip(*model.predict(text, k=-1), strict=True)).get("__label__hq", 0), 1) for text in texts]
    assert scores(texts, model=name) == expected
    assert expected[0] > 0.9 > 0.1 > expected[1]


@pytest.mark.parametrize(
    ("training", "quantizing"),
    [
        ({"minn": 1, "maxn": 4, "wordNgrams": 3, "loss": "hs", "dim": 16}, None),
        ({"minn": 3, "maxn": 3, "loss": "ns", "dim": 7}, {"dsub": 3, "cutoff": 300}),
    ],
)
def test_character_ngrams_of_any_script_score_as_in_the_library(models, scores, tmp_path, training, quantizing):
    model = fasttext.train_supervised(str(models / "train.txt"), **TRAINING | training, lr=1)
    if quantizing:
        model.quantize(**quantizing)
    model.save_model(str(tmp_path / "ngrams.bin"))
    texts = ["theorems prooved", "fünfzig 河 😀casino é", "<", "__label__lq __label__new river", "x" * 300, ""]
    expected = [min(dict(zip(*model.predict(text, k=-1), strict=True)).get("__label__hq", 0), 1) for text in texts]
    assert scores(texts, model=tmp_path / "ngrams.bin") == expected
    assert len(set(expected)) > 3


def test_a_label_that_predict_leaves_out_scores_zero_and_none_scores_over_one(models, scores, tmp_path):
    model = fasttext.load_model(str(models / "hs.bin"))
    model.set_matrices(model.get_input_matrix(), model.get_output_matrix() * 100)
    model.save_model(str(tmp_path / "sure.bin"))
    texts = [BAD, " ".join(WORDS["1"])]
    labels, probabilities = model.predict(texts[1], k=-1)
    assert "__label__lq" not in labels and probabilities[0] > 1
    assert scores(texts, model=tmp_path / "sure.bin", label="lq") == [1, 0]


def test_bounds_drop_and_a_score_at_the_bound_stays(judge, scores):
    texts = [GOOD, "proof casino", BAD]
    middle = scores(texts)[1]
    outcome = judge(texts, min=middle, max=middle)
    assert reasons_of(outcome) == ["fasttext_above_max", None, "fasttext_below_min"]
    assert (outcome.columns, outcome.details[1].as_py()) == ({}, f"hq {middle:.6f}")
    assert reasons_of(judge(texts, column="score")) == [None] * 3
    assert reasons_of(judge(texts, max=0)) == ["fasttext_above_max"] * 3


def test_the_whole_text_is_scored_whatever_parts_its_words(scores):
    gaps = [" ", "\n", "\r\n\r\n", "\0", "\t", " </s> ", "\n</s>\0</s>\n"]
    assert len(set(scores([f"casino{gap}{GOOD}" for gap in gaps] + [f"</s> casino {GOOD} </s>"]))) == 1
    glued, unknown = scores(["proof</s> casino", "proofs casino"])
    assert max(glued, unknown) < 0.5


def test_only_the_start_of_a_long_text_is_scored(scores):
    start = f"{GOOD} é"
    assert scores([f"{start} {BAD * 9}"], max_chars=len(start)) == scores([start])


def test_labels_may_have_their_prefix_or_be_numbers_or_be_several(scores):
    text = ["proof casino zwei"]
    assert scores(text, label="__label__hq") == scores(text) == scores(text, label=["hq", "__label__hq"])
    assert scores(text, label=["hq", 1]) == [pytest.approx(scores(text)[0] + scores(text, label=1)[0])]


def test_a_wrong_label_is_refused_at_launch(models):
    with pytest.raises(ConfigError, match=r'no label "HQ" \(found: .*lq.*Did you mean "hq"'):
        FastText(model=models / "hs.bin", label="HQ", min=0.5).pack_files(LocalLaunch())


def test_a_file_that_is_no_classifier_is_refused_at_launch(models, tmp_path):
    whole = (models / "hs.bin").read_bytes()
    files = {
        "is no fastText model": b"",
        "is no fastText model. Set": (models / "train.txt").read_bytes(),
        "is a Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n",
        "holds word vectors": (models / "vectors.bin").read_bytes(),
        "has version 13": whole[:4] + struct.pack("<i", 13) + whole[8:],
        "has n-grams of over 64": whole[:28] + struct.pack("<i", 65) + whole[32:],
        "has no labels": whole[:72] + bytes(4) + whole[76:],
        "is cut short or damaged": whole[:2000].ljust(len(whole), b"\0"),
    }
    for message, content in files.items():
        (tmp_path / "model.bin").write_bytes(content)
        with pytest.raises(ConfigError, match=f"model.bin {message}"):
            FastText(model=tmp_path / "model.bin", label="hq", min=0.5).pack_files(LocalLaunch())


@pytest.mark.parametrize("name", ["softmax.bin", "softmax.ftz"])
def test_a_model_that_is_cut_anywhere_is_refused(models, name):
    whole = (models / name).read_bytes()
    assert sorted(model_labels(whole, name)) == ["__label__1", "__label__hq", "__label__lq"]
    for size in [*range(4, 600), *range(600, len(whole), 97), len(whole) - 1]:
        with pytest.raises(ConfigError, match="cut short"):
            model_labels(whole[:size], name)


def test_a_model_with_both_matrices_quantized_is_read(tmp_path, scores):
    (tmp_path / "train.txt").write_text("".join(f"__label__{n} word{n}\n" for n in range(300)))
    model = fasttext.train_supervised(str(tmp_path / "train.txt"), **TRAINING)
    model.quantize(qout=True)
    model.save_model(str(tmp_path / "many.ftz"))
    expected = dict(zip(*model.predict("word7", k=-1), strict=True))["__label__7"]
    assert scores(["word7"], model=tmp_path / "many.ftz", label=7) == [expected]


def test_a_model_with_damaged_numbers_is_an_error(models, scores, tmp_path):
    (tmp_path / "nan.bin").write_bytes((models / "softmax.bin").read_bytes()[:-4] + struct.pack("<f", float("nan")))
    with pytest.raises(RunError, match=r"nan\.bin gives scores that are NaN"):
        scores([GOOD], model=tmp_path / "nan.bin")


def test_a_model_with_any_byte_of_its_structure_changed_is_refused_or_runs(models, tmp_path):
    """The kernels check no index, so one that the parser lets through would crash the process."""
    whole, rng = (models / "softmax.ftz").read_bytes(), random.Random(0)
    outcomes = set()
    for place in [*range(8, 92), *rng.sample(range(92, 3000), 150)]:
        (file := tmp_path / f"{place}.ftz").write_bytes(whole[:place] + b"\x7f" + whole[place + 1 :])
        try:
            outcomes.add(len(Classifier(str(file), "m").predict(pa.array([GOOD, BAD], pa.large_string())).best))
        except ConfigError:
            outcomes.add("refused")
    assert outcomes == {2, "refused"}


def test_it_declares_its_column():
    assert FastText(model="m.bin", label="hq", column="quality").adds == {"quality": "float"}
    assert FastText(model="m.bin", label="hq", min="50%").adds == {}


@pytest.mark.parametrize(("settings", "message"), [({}, "would go unused"), ({"min": 0.6, "max": 0.4}, "swap them")])
def test_settings_that_cannot_be_meant_are_refused(settings, message):
    with pytest.raises(ValidationError, match=message):
        FastText(model="m.bin", label="hq", **settings)
