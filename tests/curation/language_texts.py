"""A few sentences in several languages, and a fastText model that knows them."""

import fasttext

TEXTS = {
    "en": "The committee met on Tuesday to discuss the future of the old library, and nothing was decided. "
    "Some of its members would rather spend the money on a new bridge over the river. ",
    "de": "Der Ausschuss hat gestern lange über die Zukunft der alten Bibliothek gesprochen und nichts beschlossen. "
    "Einige Mitglieder würden das Geld lieber für eine neue Brücke ausgeben. ",
    "zh": "委员会昨天讨论了旧图书馆的未来，但是没有作出任何决定。有些成员认为这笔钱应该用来建一座新桥。",
    "zh-Hant": "委員會昨天討論了舊圖書館的未來，但是沒有作出任何決定。有些成員認為這筆錢應該用來建一座新橋。",
    "sr": "Одбор је јуче дуго разговарао о будућности старе библиотеке, али ништа није одлучено. "
    "Неки чланови би радије потрошили новац на нови мост преко реке. ",
    "sr-Latn": "Odbor je juče dugo razgovarao o budućnosti stare biblioteke, ali takođe nije uspeo da donese rešenje. "
    "Predsednik opštine želi da se ovde pre leta izgradi novi most preko reke, gde će deca bezbedno da prelaze. ",
}
LIKE_GLOTLID = dict(zip(TEXTS, "eng_Latn deu_Latn cmn_Hani cmn_Hani srp_Cyrl srp_Latn".split(), strict=True))
LIKE_LID_176 = dict(zip(TEXTS, "en de zh zh sr sr".split(), strict=True))


def train(path, labels, **settings):
    """Save a model that gives each of the texts the label that `labels` has for it."""
    lines = path.with_suffix(".txt")
    lines.write_text("".join(f"__label__{labels[key]} {text}\n" for key, text in TEXTS.items()) * 20, encoding="utf-8")
    training = {"dim": 8, "bucket": 2000, "minn": 1, "maxn": 3, "lr": 1, "epoch": 20, "thread": 1, "verbose": 0}
    fasttext.train_supervised(str(lines), **training | settings).save_model(str(path))
    return path
