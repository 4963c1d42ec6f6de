"""Extracting the main text from HTML, with limits on pages that would take too much time or memory.

The markup is checked before it is parsed, by counts that err on the high side. The tree's depth is checked after.

All limits are counts and none is a timer, so that every machine drops the same pages. For the same reason trafilatura
doesn't deduplicate: that would make a page's text depend on the pages before it.
"""

import functools
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import pyarrow as pa

from beam_tok.config import SourceConfig
from beam_tok.config.source import MAX_PAGE_SIZE
from beam_tok.curation.columns import masks_by_reason, texts_of
from beam_tok.curation.step import Judge, Outcome, Step
from beam_tok.errors import import_extra

TOO_LARGE, TOO_DEEP, TOO_COMPLEX = "extract_too_large", "extract_too_deep", "extract_too_complex"

MAX_UNCLOSED = 5000
MAX_ATTRIBUTES = 500  # of one element
MAX_NAMES = 20_000  # distinct names of elements, or of attributes
MAX_OPTIONS = 10_000  # in one select
MAX_FORMATTING = 500  # different formatting elements, such as <font>, that are open at once
MAX_COPIES = 1_000_000  # a parser may reopen each open formatting element at every later tag

# Once a match has begun it can't fail, which keeps the search linear in time.
_TAG = re.compile(
    r"""<(?:!--(?:-?>|(?:[^-]++|-(?!-!?>))*+)
    |(?i:script(?=[\s>])(?:[^<]++|<(?!/script))*+)
    |(/?[a-zA-Z][^\s/>]*+)((?:[^>=]++|=\s*+(?:"[^"]*+"?|'[^']*+'?)?)*+))""",
    re.VERBOSE | re.ASCII,
)
_ATTRIBUTE = re.compile(r"""([^\s/=]++)(?:\s*+=\s*+(?:"[^"]*+"?|'[^']*+'?|\S*+))?""", re.ASCII)
_FORMATTING = frozenset("b big code em font i nobr s small strike strong tt u".split())
_NEED_NO_END = frozenset(
    "area base br col embed hr img input link meta param source track wbr a p li dt dd option tr td th".split()
)
_ALIKE_KEPT = 3  # a parser forgets further formatting elements with the same attributes

_ORDINARY_SIZE = 500_000
_ORDINARY_DEPTH = 40
_FORMATTING_TAG = re.compile(rf"<(?i:{'|'.join(sorted(_FORMATTING))})(?=[\s/>])[^>]*+", re.ASCII)
_LONG_TAG = re.compile(rf"<[a-zA-Z][^>]{{{2 * MAX_ATTRIBUTES},}}+")

Tags = list[tuple[str, str]]  # each tag's name (with a slash first for an end tag) and its attributes


class Limits(NamedTuple):
    """The limits that differ between extractors. Their work grows with depth times tags, or depth times characters."""

    elements: int
    depth: int
    depth_times_tags: int
    depth_times_characters: int


class PageRejected(Exception):
    """Raised to drop a page, with the reason and the detail that is saved beside it."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(reason, detail)
        self.reason, self.detail = reason, detail


def _check(count: int, most: int, reason: str, what: str) -> None:
    if count > most:
        raise PageRejected(reason, f"more than {most:,} {what}")


def _check_attributes(tags: Tags) -> None:
    """Limit the number of attributes. An attribute takes at least two characters, so short tags are not examined."""
    lists = {attributes for _, attributes in tags}
    lists.add(" ".join(attributes for name, attributes in tags if name in ("html", "body")))  # a parser merges those
    for attributes in lists:
        if len(attributes) > 2 * MAX_ATTRIBUTES:
            _check(len(set(_ATTRIBUTE.findall(attributes))), MAX_ATTRIBUTES, TOO_COMPLEX, "attributes in an element")
    if sum(map(len, lists)) > 2 * MAX_NAMES:
        names = {name for attributes in lists for name in _ATTRIBUTE.findall(attributes)}
        _check(len(names), MAX_NAMES, TOO_COMPLEX, "names of attributes")


def _check_formatting(tags: Tags) -> None:
    held: dict[str, list[str]] = defaultdict(list)
    count = copies = 0
    for name, attributes in tags:
        copies += count
        if name in _FORMATTING:
            if held[f"/{name}"].count(attributes) < _ALIKE_KEPT:
                held[f"/{name}"].append(attributes)
                count += 1
                _check(count, MAX_FORMATTING, TOO_DEEP, "open formatting elements")
        elif held.get(name):
            held[name].pop()
            count -= 1
    _check(copies, MAX_COPIES, TOO_COMPLEX, "formatting elements to open again")


def _check_unclosed(tags: Tags) -> None:
    unclosed: Counter[str] = Counter()
    total = options = 0
    for name, attributes in tags:
        if name[0] == "/":
            if unclosed[name[1:]]:
                unclosed[name[1:]] -= 1
                total -= 1
        elif name == "option":
            options += 1
            _check(options, MAX_OPTIONS, TOO_COMPLEX, "options in a select")
        elif name not in _NEED_NO_END and not (unclosed["svg"] and attributes.endswith("/")):
            unclosed[name] += 1
            total += 1
            options = 0 if name == "select" else options
            _check(total, MAX_UNCLOSED, TOO_DEEP, "unclosed elements")


def _check_markup(markup: str) -> None:
    tags = [(name.lower(), attributes) for name, attributes in _TAG.findall(markup) if name]
    _check_unclosed(tags)
    _check(len({name for name, _ in tags if name[0] != "/"}), MAX_NAMES, TOO_COMPLEX, "names of elements")
    _check_attributes(tags)
    _check_formatting(tags)


def _check_tree(tree: Any, depth: int, limits: Limits) -> None:
    level, elements = [tree.document], 0
    for _ in range(depth + 1):
        parents, level = level, []
        for parent in parents:
            child = parent.first_element_child  # `children` takes quadratic time
            while child is not None:
                level.append(child)
                child = child.next_element_sibling
        if not level:
            return
        elements += len(level)
        _check(elements, limits.elements, TOO_LARGE, "elements")
    raise PageRejected(TOO_DEEP, f"more than {depth:,} levels")


def _is_ordinary(markup: str, tags: int, limits: Limits) -> bool:
    """Return whether a quick check shows the markup to be harmless. Most pages pass, which saves half of the time."""
    if len(markup) > _ORDINARY_SIZE or tags > MAX_UNCLOSED or markup.count("=") > MAX_NAMES:
        return False
    formatting = _FORMATTING_TAG.findall(markup)
    may_be_open = min(len(formatting), _ALIKE_KEPT * len(set(formatting)))
    if may_be_open > MAX_FORMATTING or may_be_open * tags > limits.elements:
        return False
    return all(len(_ATTRIBUTE.findall(tag)) <= MAX_ATTRIBUTES for tag in _LONG_TAG.findall(markup))


def parsed(markup: str, parse: Callable[[str], Any], limits: Limits) -> Any:
    """Parse a page and return its tree. Raise `PageRejected` if it is over a limit."""
    tags = markup.count("<")
    _check(tags, 2 * limits.elements, TOO_LARGE, "tags")
    if not (is_ordinary := _is_ordinary(markup, tags, limits)):
        _check_markup(markup)
    tree = parse(markup)
    depth = min(limits.depth, limits.depth_times_tags // (tags + 1), limits.depth_times_characters // (len(markup) + 1))
    if not is_ordinary or tree.document.query_selector(">".join("*" * min(depth, _ORDINARY_DEPTH))) is not None:
        _check_tree(tree, depth, limits)
    return tree


Extractor = Callable[[Any], str | None]  # takes a page's tree

_LONG_SPACE = re.compile(r"((?:\s|&nbsp;){100})(?:\s|&nbsp;)++")


class Extract(Step):
    """Replaces each page's HTML with its main text, using resiliparse."""

    name = "extract"
    rewrites = True
    holds_gil = True
    libraries: ClassVar[tuple[str, ...]] = ("resiliparse",)
    extra = "html"

    @property
    def limits(self) -> Limits:
        return Limits(elements=200_000, depth=512, depth_times_tags=2 * 10**7, depth_times_characters=10**9)

    def extractor(self) -> Extractor:
        extract = _imported("resiliparse.extract.html2text").extract_plain_text
        return lambda tree: extract(
            tree, main_content=True, alt_texts=False, list_bullets=False, comments=False, post_meta=False
        )

    def load(self, files: Mapping[str, str]) -> Judge:
        parse = _imported("resiliparse.parse.html").HTMLTree.parse
        return functools.partial(_judge, functools.partial(_main_text, parse, self.extractor(), self.limits))


class ExtractPrecisely(Extract):
    """Extracts with trafilatura. Its settings are FineWeb's, except that it doesn't deduplicate across pages."""

    libraries = ("resiliparse", "trafilatura", "lxml")

    @property
    def identity(self) -> str:
        return f"{self.name} trafilatura"

    @property
    def limits(self) -> Limits:
        # lxml silently cuts a page off at a depth of 256.
        return Limits(elements=50_000, depth=250, depth_times_tags=2 * 10**6, depth_times_characters=2 * 10**8)

    def extractor(self) -> Extractor:
        extract = _imported("trafilatura").extract
        logging.getLogger("trafilatura").setLevel(logging.CRITICAL)  # it logs each page without text; we count those
        return lambda tree: extract(_simplified(tree), favor_precision=True, include_comments=False, deduplicate=False)


def _simplified(tree: Any) -> str:
    """Return the page's HTML without cell spans and very long runs of spaces.

    trafilatura takes quadratic time on a run of spaces, and creates every cell that a table cell spans.
    """
    for cell in tree.document.query_selector_all("[colspan], [rowspan]"):
        cell.remove_attribute("colspan")
        cell.remove_attribute("rowspan")
    return _LONG_SPACE.sub(r"\1", tree.document.html)


def extraction_for(source: SourceConfig) -> list[Step]:
    kind = {"resiliparse": Extract, "trafilatura": ExtractPrecisely}.get(source.extract or "none")
    return [kind()] if kind else []


def _imported(module: str) -> Any:
    return import_extra(module, feature="The step extract", extra=Extract.extra)


def _main_text(parse: Callable[[str], Any], extract: Extractor, limits: Limits, page: pa.Scalar) -> str:
    if page.as_buffer().size > MAX_PAGE_SIZE:
        raise PageRejected(TOO_LARGE, f"more than {MAX_PAGE_SIZE:,} bytes")
    tree = parsed(page.as_py(), parse, limits)
    try:
        text = extract(tree)
    except MemoryError:  # this depends on the machine, so it must not decide whether a page is dropped
        raise
    except Exception as error:  # one odd page among billions must not stop a run
        raise PageRejected("extract_failed", type(error).__name__) from None
    if not text or text.isspace():
        raise PageRejected("extract_no_text", "")
    return text


def _judge(main_text: Callable[[pa.Scalar], str], documents: pa.Table) -> Outcome:
    results: list[tuple[str, str | None, str | None]] = []
    for page in texts_of(documents):
        try:
            results.append((main_text(page), None, None))
        except PageRejected as rejected:
            results.append(("", rejected.reason, rejected.detail or None))
    texts, reasons, details = zip(*results, strict=True)
    return Outcome(masks_by_reason(reasons), pa.array(texts, pa.large_string()), details=pa.array(details, pa.string()))
