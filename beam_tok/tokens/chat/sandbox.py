"""Rendering a chat template in Jinja's sandbox, within limits, and tracing each piece of output to its message."""

import datetime
import json
from collections.abc import Iterable, Iterator
from types import BuiltinMethodType
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from beam_tok.tokens.chat.messages import GENERATED, Conversation, Stretch

MAX_STEPS = 5_000_000  # of one render; a long conversation gets more
MAX_LENGTH = 1 << 26  # of a text; a large conversation gets more
_STEPS_FOR_A_PAIR = 10  # of messages, since some templates look through all of them for each
_STEPS_FOR_A_CALL = 10
_MAX_BITS = 1 << 16
_SHORT_LIST = 32  # a loop over one is counted at its start, as if it had no break

BUDGET = "the budget"  # with a space in it, no template can name it
COUNTED, _BOUNDED = "the steps", "the size"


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
            if type(argument) is not str or len(argument) > MAX_LENGTH:
                self.check(argument)

    def check(self, value: Any) -> None:
        if isinstance(value, str):
            self.check_length(len(value))
        elif isinstance(value, (list, tuple)) and len(value) > MAX_STEPS:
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
def _counted(context: Context, items: Iterable[Any]) -> Iterable[Any]:
    budget = context.parent[BUDGET]
    if type(items) is list and len(items) <= _SHORT_LIST:
        budget.spend(len(items))
        return items
    return (budget.spend(1) or item for item in items)


@jinja2.pass_context
def _bounded(context: Context, value: Any) -> Any:
    context.parent[BUDGET].check(value)
    return value


FILTERS = {COUNTED: _counted, _BOUNDED: _bounded}


def _add_checks(tree: nodes.Template) -> None:
    """Add checks of the limits to a template. A value can grow across a loop's rounds only through a namespace."""
    for loop in list(tree.find_all(nodes.For)):
        loop.iter = nodes.Filter(loop.iter, COUNTED, [], [], None, None)
    for assignment in list(tree.find_all(nodes.Assign)):
        if isinstance(assignment.target, nodes.NSRef):
            assignment.node = nodes.Filter(assignment.node, _BOUNDED, [], [], None, None)
    for block in list(tree.find_all(nodes.AssignBlock)):
        block.filter = nodes.Filter(block.filter, _BOUNDED, [], [], None, None)


_CUT = "\ud800"  # no valid text holds a lone surrogate
_DICT_ATTRIBUTES = frozenset(dir(dict))
_STR_METHODS = frozenset(name for name in dir(str) if not name.startswith(("_", "format")))
_DICT_METHODS = frozenset(("get", "items", "keys", "values"))
_LOOP_NUMBERS = frozenset(("first", "last", "index", "index0", "length"))
# With a space in them, no template can name these filters.
_OWNER_FILTER, _GENERATION_FILTER = "the owner", "the generation"
OWN_FILTERS = frozenset((*FILTERS, _OWNER_FILTER, _GENERATION_FILTER))


class _Generation(Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.FilterBlock(body, nodes.Filter(None, _GENERATION_FILTER, [], [], None, None)).set_lineno(line)


class _Namespace(Namespace):
    """Takes no name that starts with an underscore, through which a template could reach Python's internals."""

    __getattribute__ = object.__getattribute__  # the values are ordinary attributes, which are faster to reach

    def __init__(self, /, *arguments: Any, **values: Any) -> None:
        for name, value in dict(*arguments, **values).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise jinja2.exceptions.SecurityError(f"a namespace can't have the attribute {name}")
        self.__dict__[name] = value

    def __repr__(self) -> str:
        return f"<Namespace {self.__dict__!r}>"


class _Dict:
    """Stands in for the class, which has more attributes than a template should see."""

    def __call__(self, /, *arguments: Any, **values: Any) -> dict[Any, Any]:
        return dict(*arguments, **values)

    def fromkeys(self, *arguments: Any) -> dict[Any, Any]:
        return dict.fromkeys(*arguments)


class _Compiler(CodeGenerator):
    """Writes the commonest lookups into the template's code, since calling the sandbox for each takes much longer."""

    def visit_Getattr(self, node: nodes.Getattr, frame: Frame) -> None:
        name, otherwise = node.attr, f"environment.getattr(obj, {node.attr!r})"
        if name in _LOOP_NUMBERS:
            self._lookup(node.node, frame, "LoopContext", f"obj.{name}", otherwise)
        elif name in _DICT_ATTRIBUTES or name in _STR_METHODS:
            super().visit_Getattr(node, frame)
        else:
            found = f"obj[{name!r}] if {name!r} in obj else undefined(None, obj, {name!r})"
            self._lookup(node.node, frame, "dict", found, otherwise)

    def visit_Getitem(self, node: nodes.Getitem, frame: Frame) -> None:
        if isinstance(node.arg, nodes.Const) and type(key := node.arg.value) is str:
            otherwise = f"environment.getitem(obj, {key!r})"
            self._lookup(node.node, frame, f"dict and {key!r} in obj", f"obj[{key!r}]", otherwise)
        else:
            super().visit_Getitem(node, frame)

    def _lookup(self, owner: nodes.Expr, frame: Frame, kind: str, found: str, otherwise: str) -> None:
        self.write(f"(({found}) if type(obj := ")  # a template's own variables get a prefix, so `obj` is free
        self.visit(owner, frame)
        self.write(f") is {kind} else {otherwise})")


class Sandbox(ImmutableSandboxedEnvironment):
    code_generator_class = _Compiler
    intercepted_binops = frozenset(("*", "**"))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        context.parent[BUDGET].check_product(operator, left, right)
        return super().call_binop(context, operator, left, right)

    def call(self, context: Context, function: Any, /, *arguments: Any, **named: Any) -> Any:
        """Call macros, `namespace` and the methods of texts and objects directly, and all else through the sandbox."""
        kind = type(function)
        if kind is Macro:
            arguments = (context.eval_ctx, *arguments)
        elif not (function is _Namespace or (kind is BuiltinMethodType and type(function.__self__) in (str, dict))):
            context.parent[BUDGET].check_call((*arguments, *named.values()))
            return super().call(context, function, *arguments, **named)
        named.pop("_loop_vars", None)  # Jinja adds these two for functions that take the context
        named.pop("_block_vars", None)
        context.parent[BUDGET].check_call((*arguments, *named.values()) if named else arguments)
        return function(*arguments, **named)

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Answer the lookups that are known to be safe directly, since the sandbox's checks are slow."""
        kind = type(obj)
        if kind is _Namespace and attribute in obj.__dict__:
            return obj.__dict__[attribute]
        if (kind is str and attribute in _STR_METHODS) or (kind is dict and attribute in _DICT_METHODS):
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)


_usual_json = json.JSONEncoder(ensure_ascii=False).encode


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    if indent is None and separators is None and not (ensure_ascii or sort_keys):
        return _usual_json(value)
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _reject(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _owner(item: Any) -> str:
    return f"{_CUT}{item.get('role', '') if type(item) is dict else ''}{_CUT}"


def _environment(kind: type[Sandbox], date: datetime.date, *, shows_owners: bool) -> Sandbox:
    sandbox = kind(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols])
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
    tree = _environment(Sandbox, datetime.date.min, shows_owners=False).parse(source)
    constants = (node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str))
    return "\0".join([*(node.data for node in tree.find_all(nodes.TemplateData)), *constants])


class Renderer:
    """Renders one template, for any number of threads."""

    sandbox_class = Sandbox

    def __init__(self, source: str, variables: dict[str, Any], date: datetime.date, *, shows_owners: bool) -> None:
        sandbox = _environment(self.sandbox_class, date, shows_owners=shows_owners)
        tree = sandbox.parse(source)
        self.has_marks = any(node.name == _GENERATION_FILTER for node in tree.find_all(nodes.Filter))
        self.names = {node.name for node in tree.find_all(nodes.Name) if node.ctx == "load"}  # those that it reads
        if shows_owners and not self.has_marks:
            tree.body = list(_with_owners(tree.body))
        self._adapt(sandbox, tree)
        tree.set_lineno(1).set_environment(sandbox)
        self._template = sandbox.from_string(tree)
        self._variables = {**sandbox.globals, "documents": None, **variables}

    def _adapt(self, sandbox: Sandbox, tree: nodes.Template) -> None:
        """Change the template before it is compiled."""
        _add_checks(tree)

    def render(self, conversation: Conversation, *, prompts: bool = False) -> list[Stretch]:
        messages, tools, own = conversation
        variables = self._variables | own if own else self._variables.copy()
        variables["messages"], variables["tools"], variables["add_generation_prompt"] = messages, tools, prompts
        budget = variables[BUDGET] = Budget(messages)
        template = self._template
        stretches, owner, texts, length = [], "", list[str](), 0
        for text in template.root_render_func(Context(template.environment, variables, None, template.blocks)):
            if (length := length + len(text)) > MAX_LENGTH:
                budget.check_length(length)
            while _CUT in text:
                last, next_owner, text = text.split(_CUT, 2)
                stretches.append((owner, "".join(texts) + last))
                owner, texts = next_owner, []
            texts.append(text)
        stretches.append((owner, "".join(texts)))
        return stretches
