"""Rendering a chat template in Jinja's sandbox, within limits, and tracing each piece of output to its message."""

import datetime
import json
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from beam_tok.tokens.chat.messages import Conversation

MAX_STEPS = 5_000_000  # of one render; a long conversation gets more
MAX_LENGTH = 1 << 26  # of a text; a large conversation gets more
_STEPS_FOR_A_PAIR = 10  # of messages, since some templates look through all of them for each
_STEPS_FOR_A_CALL = 10
_MAX_BITS = 1 << 16

BUDGET = "the budget"  # with a space in it, no template can name it
_COUNTED, _BOUNDED = "the steps", "the size"


class Endless(Exception):
    """Raised when a template passes a limit. Its argument says which."""


class Budget:
    __slots__ = ("_length", "_messages", "_steps")

    def __init__(self, messages: list[dict[str, Any]]) -> None:
        self._messages = messages
        self._length = 0  # worked out only for a very long text
        self._steps = MAX_STEPS + _STEPS_FOR_A_PAIR * len(messages) ** 2

    def spend(self, steps: int) -> None:
        self._steps -= steps
        if self._steps < 0:
            raise Endless(f"it takes more than {MAX_STEPS:,} steps")

    def check_length(self, length: int) -> None:
        if length > MAX_LENGTH:
            self._length = self._length or MAX_LENGTH + 2 * len(str(self._messages))
            if length > self._length:
                raise Endless(f"it makes a text of more than {MAX_LENGTH:,} characters")

    def check_call(self, arguments: Iterable[Any]) -> None:
        self.spend(_STEPS_FOR_A_CALL)
        for argument in arguments:
            self.check(argument)

    def check(self, value: Any) -> None:
        if isinstance(value, str):
            self.check_length(len(value))
        elif isinstance(value, list | tuple) and len(value) > MAX_STEPS:
            raise Endless(f"it makes a list of more than {MAX_STEPS:,} items")

    def check_product(self, operator: str, left: Any, right: Any) -> None:
        """Check the size of a product or a power before it is computed."""
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _MAX_BITS:
                raise Endless(f"it makes a number of more than {_MAX_BITS:,} bits")
        for repeated, times in ((left, right), (right, left)):
            if isinstance(repeated, str | list | tuple) and isinstance(times, int):
                self.spend(len(repeated) * max(times, 0))


@jinja2.pass_context
def _counted(context: Context, items: Iterable[Any]) -> Iterator[Any]:
    spend = context.parent[BUDGET].spend
    for item in items:
        spend(1)
        yield item


@jinja2.pass_context
def _bounded(context: Context, value: Any) -> Any:
    context.parent[BUDGET].check(value)
    return value


FILTERS = {_COUNTED: _counted, _BOUNDED: _bounded}


def add_checks(tree: nodes.Template) -> None:
    """Add checks of the limits to a template. A value can grow across a loop's rounds only through a namespace."""
    for loop in list(tree.find_all(nodes.For)):
        loop.iter = nodes.Filter(loop.iter, _COUNTED, [], [], None, None)
    for assignment in list(tree.find_all(nodes.Assign)):
        if isinstance(assignment.target, nodes.NSRef):
            assignment.node = nodes.Filter(assignment.node, _BOUNDED, [], [], None, None)
    for block in list(tree.find_all(nodes.AssignBlock)):
        block.filter = nodes.Filter(block.filter, _BOUNDED, [], [], None, None)


GENERATED = "generation"  # the owner of what stands in {% generation %}

_CUT = "\ud800"  # no valid text holds a lone surrogate
_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_NUMBERS = frozenset(("first", "last", "index", "index0", "length"))
# With a space in them, no template can name these filters.
_OWNER_FILTER, _GENERATION_FILTER = "the owner", "the generation"

Stretch = tuple[str, str]  # an owner, and text. The owner is a role, GENERATED, or empty


class _Generation(Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.FilterBlock(body, nodes.Filter(None, _GENERATION_FILTER, [], [], None, None)).set_lineno(line)


class _Namespace(Namespace):
    """Takes no name that starts with an underscore, through which a template could reach Python's internals."""

    def __init__(self, /, *arguments: Any, **values: Any) -> None:
        super().__init__()
        for name, value in dict(*arguments, **values).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise jinja2.exceptions.SecurityError(f"a namespace can't have the attribute {name}")
        super().__setitem__(name, value)


class _Dict:
    """Stands in for the class, which has more attributes than a template should see."""

    def __call__(self, /, *arguments: Any, **values: Any) -> dict[Any, Any]:
        return dict(*arguments, **values)

    def fromkeys(self, *arguments: Any) -> dict[Any, Any]:
        return dict.fromkeys(*arguments)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("*", "**"))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        context.parent[BUDGET].check_product(operator, left, right)
        return super().call_binop(context, operator, left, right)

    def call(self, context: Context, function: Any, /, *arguments: Any, **named: Any) -> Any:
        context.parent[BUDGET].check_call((*arguments, *named.values()))
        return super().call(context, function, *arguments, **named)

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Answer the commonest lookups directly, since the sandbox would spend most of a render on them."""
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if kind is LoopContext and attribute in _LOOP_NUMBERS:
            return getattr(obj, attribute)
        if kind is _Namespace and attribute in (values := object.__getattribute__(obj, "_Namespace__attrs")):
            return values[attribute]
        return super().getattr(obj, attribute)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _reject(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _owner(item: Any) -> str:
    return f"{_CUT}{item.get('role', '') if type(item) is dict else ''}{_CUT}"


def _environment(date: datetime.date, *, shows_owners: bool) -> _Sandbox:
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols])
    generated = f"{_CUT}{GENERATED}{_CUT}{{}}{_CUT}{_CUT}".format if shows_owners else str
    sandbox.filters.update({"tojson": _to_json, _OWNER_FILTER: _owner, _GENERATION_FILTER: generated, **FILTERS})
    sandbox.globals.update(
        raise_exception=_reject, strftime_now=lambda format: date.strftime(format), dict=_Dict(), namespace=_Namespace
    )
    return sandbox


def _showing_owner(item: nodes.Expr) -> nodes.Output:
    return nodes.Output([nodes.Filter(item, _OWNER_FILTER, [], [], None, None)])


def _with_owners(body: list[nodes.Node]) -> Iterator[nodes.Node]:
    """Have each outermost loop say whose turn it is. That goes straight to the output, unseen by the template."""
    for node in body:
        yield node
        if isinstance(node, nodes.If):
            for branch in (node, *node.elif_):
                branch.body = list(_with_owners(branch.body))
            node.else_ = list(_with_owners(node.else_))
        elif isinstance(node, nodes.For) and (found := _message_of(node)):
            node.body.insert(found[0], _showing_owner(nodes.Name(found[1], "load")))
            yield _showing_owner(nodes.Const(None))


def _message_of(loop: nodes.For) -> tuple[int, str] | None:
    """Return from which statement on, and under which name, a loop has its message, which it may look up first."""
    if loop.recursive or not loop.find(nodes.Output) or not isinstance(loop.target, nodes.Name):
        return None
    for place, node in enumerate(loop.body):
        if not isinstance(node, nodes.Assign):
            break
        index = node.node.arg if isinstance(node.node, nodes.Getitem) else None
        if isinstance(index, nodes.Name) and index.name == loop.target.name and isinstance(node.target, nodes.Name):
            return place + 1, node.target.name
    return 0, loop.target.name


def literal_text(source: str) -> str:
    """Return all text that a template spells out."""
    tree = _environment(datetime.date.min, shows_owners=False).parse(source)
    constants = (node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str))
    return "\0".join([*(node.data for node in tree.find_all(nodes.TemplateData)), *constants])


class Renderer:
    """Renders one template, for any number of threads."""

    def __init__(self, source: str, variables: dict[str, Any], date: datetime.date, *, shows_owners: bool) -> None:
        sandbox = _environment(date, shows_owners=shows_owners)
        tree = sandbox.parse(source)
        self.has_marks = any(node.name == _GENERATION_FILTER for node in tree.find_all(nodes.Filter))
        self.names = {node.name for node in tree.find_all(nodes.Name) if node.ctx == "load"}  # those that it reads
        if shows_owners and not self.has_marks:
            tree.body = list(_with_owners(tree.body))
        add_checks(tree)
        tree.set_lineno(1).set_environment(sandbox)
        self._template = sandbox.from_string(tree)
        self._variables = {**sandbox.globals, "documents": None, **variables}

    def render(self, conversation: Conversation, *, prompts: bool = False) -> list[Stretch]:
        messages, tools, own = conversation
        variables = self._variables | own if own else self._variables
        variables = {**variables, "messages": messages, "tools": tools, "add_generation_prompt": prompts}
        budget = variables[BUDGET] = Budget(messages)
        texts, length = [], 0
        for text in self._template.root_render_func(self._template.new_context(variables, shared=True)):
            texts.append(text)
            if (length := length + len(text)) > MAX_LENGTH:
                budget.check_length(length)
        parts = ["", *"".join(texts).split(_CUT)]
        return list(zip(parts[::2], parts[1::2], strict=True))
