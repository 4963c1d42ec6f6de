"""Reading a report as a tree would show it."""

from collections import defaultdict
from html.parser import HTMLParser

ATTACK = "document.title='taken'"
HOSTILE_TEXTS = [
    f"</script><script>{ATTACK}</script>",
    f'</span></div><img src=/fetched onerror="{ATTACK}">',
    "</style><link rel=stylesheet href=/fetched><!-- &amp; {{ 7 * 7 }} 鬱🦜",
]
HOSTILE_RECORDS = [{"id": f'"><svg onload="{ATTACK}">{text}', "text": text} for text in HOSTILE_TEXTS]
OUR_TAGS = set(
    "html head meta link title style body header h1 h2 h3 p bdi div b span small main section table tbody tr th td i "
    "details summary article em footer code".split()
)


class Page(HTMLParser):
    """`text` has the text of each section by its id; `ids` and `pieces` have that of the sample rows' pieces."""

    def __init__(self, html):
        super().__init__()
        self.elements, self.text, self.ids, self.pieces = [], defaultdict(str), [], []
        self._section, self._into = "head", None
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.elements.append((tag, attributes))
        if tag in ("title", "style", "header", "section", "footer"):
            self._section = attributes.get("id", tag)
        classes = attributes.get("class", "").split()
        if "id" in classes:
            self.ids.append("")
            self.pieces.append("")
        self._into = self.ids if "id" in classes else self.pieces if "text" in classes else None

    def handle_endtag(self, tag):
        self._into = None

    def handle_data(self, data):
        self.text[self._section] += f" {data}"
        if self._into is not None:
            self._into[-1] += data

    def words(self, section):
        return " ".join(self.text[section].split())

    def assert_is_inert(self):
        assert {tag for tag, _ in self.elements} <= OUR_TAGS
        assert not [name for _, attributes in self.elements for name in attributes if name.startswith(("on", "src"))]
        assert [attributes["href"] for _, attributes in self.elements if "href" in attributes] == ["data:,"]
        assert "url(" not in self.text["style"]
        assert "@import" not in self.text["style"]
