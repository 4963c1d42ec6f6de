"""Rendering a conversation whose texts are placeholders, and finding for which real texts the output would be the same.

A placeholder stands for any text that isn't empty and has no whitespace at its ends. Most templates only move such a
text around. Where one looks into it, as with `'</think>' in content`, the answer for the placeholder also holds for
every text that lacks certain characters or words, and those are noted. Any operation that isn't known here to be that
simple makes the trace fail.
"""

import datetime
import functools
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import BuiltinMethodType
from typing import Any

from jinja2 import Undefined, nodes
from jinja2.runtime import Context, Macro
from jinja2.visitor import NodeTransformer
from markupsafe import Markup

from beam_tok.tokens.chat.messages import Conversation, Stretch
from beam_tok.tokens.chat.sandbox import COUNTED, OWN_FILTERS, Renderer, Sandbox

MAX_PLACEHOLDERS = 256
# Placeholders are made of rare Chinese characters. Those are letters, so the check for missing words sees them.
_FIRST, _LENGTH = 0x20000, 16  # no template unpacks a text into as many variables
PLACEHOLDER_CHARACTER = re.compile("[\U00020000-\U000200ff]")
_PLACEHOLDER = re.compile(f"({PLACEHOLDER_CHARACTER.pattern}){{{_LENGTH}}}")


def placeholder(number: int) -> str:
    return chr(_FIRST + number) * _LENGTH


def split_at_placeholders(text: str) -> tuple[list[str], list[int]]:
    """Return the texts around the placeholders, and the placeholders' numbers."""
    pieces = _PLACEHOLDER.split(text)
    return pieces[::2], [ord(character) - _FIRST for character in pieces[1::2]]


def _strings(value: Any) -> Iterator[str]:
    """Yield a value's strings. An object that can't be searched, such as a generator, counts as a placeholder."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.items() if isinstance(value, dict) else value:
            yield from _strings(item)
    elif not isinstance(value, int | float | range | Undefined | None):
        yield placeholder(0)


def _is_known(value: Any) -> bool:
    """Return whether a value is the same for all texts."""
    return not any(map(PLACEHOLDER_CHARACTER.search, _strings(value)))


@dataclass
class Trace:
    """The conditions that texts must meet to be rendered like their placeholders."""

    firsts: set[str] = field(default_factory=set)  # no text may start with one of these characters
    lasts: set[str] = field(default_factory=set)  # or end with one of these
    words: set[str] = field(default_factory=set)  # or contain one of these
    has_failed: bool = False
    renders: int = 0

    def require(self, condition: object) -> None:
        self.has_failed |= not condition

    def note_start(self, text: str, word: str) -> None:
        """Rule out that the word covers the first character of any placeholder in the text."""
        for before in split_at_placeholders(text)[0][:-1]:
            self.firsts.update(word[place] for place in range(len(word)) if before.endswith(word[:place]))

    def note_end(self, text: str, word: str) -> None:
        """Rule out that the word covers the last character of any placeholder. It may reach on into the next one."""
        _, *afters = split_at_placeholders(text)[0]
        for number, after in enumerate(afters, 1):
            for place, character in enumerate(word, 1):
                if after.startswith(word[place:]) or (number < len(afters) and word.startswith(after, place)):
                    self.lasts.add(character)

    def note_search(self, text: str, word: Any) -> None:
        self.require(type(word) is str and word and _is_known(word))
        if not (self.has_failed or _is_known(text)):
            self.words.add(word)
            self.note_start(text, word)
            self.note_end(text, word)

    def note_comparison(self, name: str, left: Any, right: Any) -> None:
        known = [side for side in (left, right) if _is_known(side)]
        is_lookup = name in ("in", "notin") and _is_known(left)
        if len(known) == 2 or (is_lookup and type(right) is dict):  # keys are always known
            return
        if is_lookup and isinstance(right, str):
            self.note_search(right, left)
        else:  # a text differs from every string that lacks its first character
            self.require(known and name in ("eq", "ne", "in", "notin"))
            self.firsts.update(*_strings(known))

    def note_method(self, name: str, owner: Any, arguments: Sequence[Any]) -> None:
        """Note the call of a built-in method, such as `strip`."""
        first = arguments[0] if arguments else None
        if type(owner) is dict and name in ("get", "items", "keys", "values"):
            self.require(_is_known(first))
        elif type(owner) is not str or _is_known((owner, arguments)):
            self.require(_is_known((owner, arguments)))
        elif name in ("strip", "lstrip", "rstrip") and _is_known(first):
            self.firsts.update(first or "")
            self.lasts.update(first or "")
        elif name in ("startswith", "endswith") and len(arguments) == 1 and _is_known(first):
            for word in _strings(first):
                (self.note_start if name == "startswith" else self.note_end)(owner, word)
        elif name in ("split", "rsplit", "partition", "rpartition", "replace"):
            self.note_search(owner, first)
        else:
            self.require(name == "join" and isinstance(first, list))

    def note_filter(self, name: str, value: Any, *arguments: Any) -> None:
        is_text = isinstance(value, str)
        if is_text and name in ("trim", "replace"):
            self.require(all(isinstance(each, str) or _is_known(each) for each in arguments))
            self.note_method("strip" if name == "trim" else name, value, arguments)
        elif name == "join" and type(value) is list and all(isinstance(item, str) for item in value):
            self.require(_is_known(arguments) and len(arguments) < 2)
        elif name in _LIST_FILTERS and not is_text:
            self.require(_is_known(arguments))
        elif not (name in ("default", "d") or (name == "string" and is_text)):
            self.require(_is_known((value, arguments)))

    def note_test(self, name: str, value: Any, *arguments: Any) -> None:
        if name in _EQUALITY_TESTS and len(arguments) == 1:
            self.note_comparison("eq", value, arguments[0])
        elif name not in _TYPE_TESTS:
            self.require(_is_known((value, arguments)))


_TYPE_TESTS = "boolean defined false float integer iterable mapping none number sequence string true undefined".split()
_EQUALITY_TESTS = "== != eq equalto ne".split()
# These never look into an item, except through the sandbox's traced lookups, filters and tests.
_LIST_FILTERS = "count first items last length list map reject rejectattr reverse select selectattr".split()
_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    **{"eq": operator.eq, "ne": operator.ne, "lt": operator.lt, "gt": operator.gt},
    **{"lteq": operator.le, "gteq": operator.ge, "in": lambda a, b: a in b, "notin": lambda a, b: a not in b},
}
_COMPARED, _PRINTED, _KNOWN, _SEQUENCE = "the comparison", "the printed", "the known", "the sequence"
_LENGTH_OF = "the length"


def _through(name: str, node: nodes.Node, *arguments: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, list(arguments), [], None, None)


class _Instrumenter(NodeTransformer):
    """Sends through a filter each operation that Jinja would compile to plain Python, unseen by the sandbox."""

    def visit_Compare(self, node: nodes.Compare) -> nodes.Node:
        self.generic_visit(node)
        (first, *others) = node.ops
        if others:
            node.expr = _through(_KNOWN, node.expr)
            for each in node.ops:
                each.expr = _through(_KNOWN, each.expr)
            return node
        left = node.expr
        is_length = isinstance(left, nodes.Filter) and left.name == "length" and left.node and not left.args
        if is_length and isinstance(first.expr, nodes.Const) and first.expr.value == 0:  # only emptiness matters
            left = _through(_LENGTH_OF, left.node)  # type: ignore[attr-defined]
        return _through(_COMPARED, left, nodes.Const(first.op), first.expr)

    def visit_Output(self, node: nodes.Output | nodes.Concat) -> nodes.Node:
        node.nodes = [_through(_PRINTED, self.visit(each)) for each in node.nodes]
        return node

    visit_Concat = visit_Output

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Node:
        self.generic_visit(node)
        if isinstance(node.arg, nodes.Slice):
            node.node = _through(_SEQUENCE, node.node)
        return node

    def visit_Pair(self, node: nodes.Pair) -> nodes.Node:
        self.generic_visit(node)
        node.key = _through(_KNOWN, node.key)
        return node


class _TracingSandbox(Sandbox):
    intercepted_binops = frozenset(Sandbox.default_binop_table) - {"+"}
    trace: Trace

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        self.trace.require(_is_known((left, right)))
        return super().call_binop(context, operator, left, right)

    def getitem(self, obj: Any, argument: Any) -> Any:
        self.trace.require(_is_known(argument) and (isinstance(argument, str) or _is_sequence(obj)))
        return super().getitem(obj, argument)

    def call(self, context: Context, function: Any, /, *arguments: Any, **named: Any) -> Any:
        given = {name: value for name, value in named.items() if name not in ("_loop_vars", "_block_vars")}
        if isinstance(function, BuiltinMethodType):
            self.trace.require(not given)
            self.trace.note_method(function.__name__, function.__self__, arguments)
        elif function is self.globals["namespace"]:
            self.trace.require(_is_known(arguments))
        elif not isinstance(function, Macro):
            self.trace.require(function in self.globals.values() and _is_known((arguments, given)))
        return super().call(context, function, *arguments, **named)

    def noting(self, name: str, function: Callable[..., Any], note: Callable[..., None]) -> Callable[..., Any]:
        """Wrap a filter or a test, so that each use is noted."""
        skipped = int(hasattr(function, "jinja_pass_arg"))  # Jinja passes such a function its context first

        @functools.wraps(function)
        def noted(*arguments: Any, **named: Any) -> Any:
            if named and name not in ("default", *_LIST_FILTERS):
                self.trace.require(_is_known(arguments[skipped:]))
            self.trace.require(_is_known(named))
            note(self.trace, name, *arguments[skipped:])
            result = function(*arguments, **named)
            self.trace.require(not isinstance(result, Markup))  # it would escape any text that is added to it
            return result

        return noted

    def checking(self, condition: Callable[[Any], bool]) -> Callable[[Any], Any]:
        """Return a filter that passes a value on, and fails the trace if the value doesn't meet the condition."""

        def check(value: Any) -> Any:
            self.trace.require(condition(value))
            return value

        return check

    def compared(self, left: Any, name: str, right: Any) -> Any:
        self.trace.note_comparison(name, left, right)
        return _COMPARISONS[name](left, right)


def _is_sequence(value: Any) -> bool:
    """Return whether taking items from the value reveals nothing about a text."""
    return not isinstance(value, str) or _is_known(value)


class Tracer(Renderer):
    """Renders conversations with placeholders, for one thread at a time."""

    sandbox_class = _TracingSandbox
    _is_traceable: bool

    def __init__(self, source: str, variables: dict[str, Any], date: datetime.date, *, shows_owners: bool) -> None:
        super().__init__(source, variables, date, shows_owners=shows_owners)
        self._is_traceable = self._is_traceable and _is_known(variables)

    def _adapt(self, sandbox: Any, tree: nodes.Template) -> None:
        super()._adapt(sandbox, tree)
        calls: Iterator[Any] = tree.find_all((nodes.Call, nodes.Filter, nodes.Test))
        spelled = [*(n.data for n in tree.find_all(nodes.TemplateData)), *(n.value for n in tree.find_all(nodes.Const))]
        self._is_traceable = _is_known(spelled) and not (
            tree.find(nodes.EvalContextModifier) or any(call.dyn_args for call in calls)
        )
        self._sandbox = sandbox
        sandbox.trace, sandbox.optimized = Trace(), False  # the optimizer would run filters before any trace
        for functions, note in ((sandbox.filters, Trace.note_filter), (sandbox.tests, Trace.note_test)):
            for name in functions.keys() - OWN_FILTERS:
                functions[name] = sandbox.noting(name, functions[name], note)
        sandbox.filters |= {
            _LENGTH_OF: len,
            _COMPARED: sandbox.compared,
            _PRINTED: sandbox.checking(lambda value: isinstance(value, str) or _is_known(value)),
            _KNOWN: sandbox.checking(_is_known),
            _SEQUENCE: sandbox.checking(_is_sequence),
        }
        _Instrumenter().visit(tree)
        for node in list(tree.find_all(nodes.Filter)):
            if node.name == COUNTED and node.node:  # the items of a loop
                node.node = _through(_SEQUENCE, node.node)

    def start(self) -> Trace:
        """Return a new trace, which the next renders fill."""
        self._sandbox.trace = trace = Trace(has_failed=not self._is_traceable)
        return trace

    def render(self, conversation: Conversation, *, prompts: bool = False) -> list[Stretch]:
        self._sandbox.trace.renders += 1
        return super().render(conversation, prompts=prompts)
