"""Generated prose in several languages. Each sentence takes one phrase from each list, so that little repeats."""

import random

_PHRASES = {
    "de": (
        "Der alte Müller|Eine junge Ärztin|Unser Nachbar|Die Lehrerin|Jeder Besucher|Mein Bruder|Das Kind|Ein Maler",
        "wandert oft|arbeitet gern|wartet lange|singt leise|liest abends|schreibt Briefe|träumt manchmal|rastet kurz",
        "in dem Garten|an der Brücke|mit den Freunden|vor dem Bahnhof|im Hafen|bei der Mühle|auf dem Markt|am Fluss",
        "und lacht.|bis es dunkel wird.|wenn es regnet.|ohne jede Eile.|wie früher.|trotz der Kälte.|nach dem Essen.",
    ),
    "fr": (
        "Le vieux meunier|Une jeune femme|Notre voisin|L'institutrice|Chaque visiteur|Mon frère|L'enfant|Un peintre",
        "se promène|travaille bien|attend longtemps|chante doucement|lit le soir|écrit des lettres|rêve parfois",
        "dans le jardin|près du pont|avec des amis|devant la gare|au port|à l'auberge|sur le marché|au bord de l'eau",
        "et sourit.|jusqu'à la nuit.|quand il pleut.|sans hâte.|comme autrefois.|malgré le froid.|après le repas.",
    ),
    "ru": (
        "Старый мельник|Молодая женщина|Наш сосед|Учительница|Каждый гость|Мой брат|Этот ребёнок|Один художник",
        "часто гуляет|охотно работает|долго ждёт|тихо поёт|читает вечером|пишет письма|иногда мечтает|отдыхает",
        "в саду|на мосту|с друзьями|у вокзала|в порту|около мельницы|на рынке|по дороге к реке",
        "и смеётся.|до темноты.|когда идёт дождь.|без спешки.|как раньше.|несмотря на холод.|после обеда.",
    ),
    "hi": (
        "बूढ़ा किसान|एक युवा डॉक्टर|हमारा पड़ोसी|गाँव का शिक्षक|हर यात्री|मेरा भाई|वह बच्चा|एक चित्रकार",
        "सुबह|शाम को|बारिश में|कभी कभी|खाने के बाद|हर रविवार|छुट्टी के दिन|सर्दियों में",
        "बगीचे में|पुल पर|दोस्तों के साथ|स्टेशन के सामने|बाज़ार में|नदी के किनारे|अपने घर पर",
        "घूमता है।|काम करता है।|गाना गाता है।|किताब पढ़ता है।|पत्र लिखता है।|आराम करता है।|इंतज़ार करता है।",
    ),
    "ko": (
        "늙은 농부는|젊은 의사가|우리 이웃은|마을 선생님이|모든 방문객은|나의 동생이|그 아이는|어느 화가가",
        "아침에|저녁마다|비가 오면|가끔|식사 후에|일요일에|쉬는 날에|겨울에도",
        "정원에서|다리 위에서|친구들과|역 앞에서|시장에서|강가에서|자기 집에서",
        "산책을 한다.|일을 했다.|노래를 부른다.|책을 읽는다.|편지를 쓴다.|잠시 쉬고 있다.|손님을 기다린다.",
    ),
    "zh": (
        "年老的农民|一位年轻的医生|我们的邻居|村里的老师|每一位游客|我的弟弟|那个孩子|这位画家",
        "早上|每天傍晚|下雨的时候|有时候|吃完饭以后|星期天|放假期间|冬天也",
        "在花园里|在桥上|和朋友一起|在车站前面|在市场中|在河边|在自己家里",
        "慢慢散步。|认真工作。|轻声唱歌。|读一本书。|给家人写信。|休息一会儿。|等待客人。",
    ),
    "ja": (
        "年老いた農夫は|若い医者が|私たちの隣人は|村の先生が|旅行者は|私の弟が|その子供は|ある画家が",
        "朝早く|毎晩|雨の日に|ときどき|食事の後で|日曜日に|休みの間|冬でも",
        "庭で|橋の上で|友達と|駅の前で|市場で|川のそばで|自分の家で",
        "散歩をする。|熱心に働いた。|歌を歌っている。|本を読みます。|手紙を書いた。|少し休む。|客を待っていた。",
    ),
    "th": (
        "ชาวนาสูงอายุ|หมอหนุ่มคนหนึ่ง|เพื่อนบ้านของเรา|ครูในหมู่บ้าน|นักท่องเที่ยว|น้องชายของฉัน|เด็กคนนั้น|จิตรกร",
        "เดินเล่น|ทำงานหนัก|ร้องเพลง|อ่านหนังสือ|เขียนจดหมาย|นั่งพัก|รอแขก|ขายผลไม้",
        "ในสวน|บนสะพาน|กับเพื่อน|หน้าสถานี|ที่ตลาด|ริมแม่น้ำ|ที่บ้าน",
        "ตอนเช้า|ทุกเย็น|เมื่อฝนตก|เป็นบางครั้ง|หลังอาหาร|วันอาทิตย์|ช่วงฤดูหนาว",
    ),
}
LANGUAGES = list(_PHRASES)


def _shuffled(phrases, rng):
    while True:
        yield from rng.sample(phrases, len(phrases))


def prose_in(language, lines=4, seed=0):
    """Each line has two sentences. With four lines, it passes the language's rules."""
    rng = random.Random(seed)
    parts = zip(*(_shuffled(phrases.split("|"), rng) for phrases in _PHRASES[language]), strict=True)
    sentences = map(("" if language in ("zh", "ja", "th") else " ").join, parts)
    gap = "" if language in ("zh", "ja") else " "
    return "\n".join(next(sentences) + gap + next(sentences) for _ in range(lines))
