"""From a conversation to segments with and without loss, checked to hold all that the conversation does."""

import contextlib
import datetime
import functools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import jinja2

from beam_tok.block import TEMPLATE_OMITS
from beam_tok.config.source import KINDS
from beam_tok.tokens.chat import loss_mask
from beam_tok.tokens.chat.coverage import Coverage, Text, split_reasoning, without
from beam_tok.tokens.chat.forms import Forms
from beam_tok.tokens.chat.frames import Frames, Segments
from beam_tok.tokens.chat.loss_mask import Controls, Cuts, Part, Turns
from beam_tok.tokens.chat.messages import (
    REASONING_FIELDS,
    RESULT_ROLES,
    SYSTEM_ROLES,
    BadConversation,
    Conversation,
    Message,
    Stretch,
)
from beam_tok.tokens.chat.sandbox import Endless, Renderer, literal_text
from beam_tok.tokens.chat.tracing import Trace, Tracer, split_at_placeholders

_CACHED_MODES = 256
# What may have to go too, since a template that takes no calls may not take their results either.
_WITH_CALLS = ((), ("tool_results",), ("tool_calls", "tool_results"), ("tools", "tool_calls", "tool_results"))
_OFTEN_REJECTED = (("system",), *_WITH_CALLS[1:], ("system", *_WITH_CALLS[-1]))
# A template that rejects one kind may also leave out one of these.
_OFTEN_UNPRINTED = ((), ("reasoning",), ("text_beside_calls",), ("variables",), ("reasoning", "variables"))
_SHOWN = {
    "system": "the text",
    "user": "the text",
    "assistant": "the text",
    "text_beside_calls": "the text beside the calls",
    "tool_calls": "the tool calls",
    "tool_results": "the text",
    "reasoning": "the reasoning",
    "tools": "the tools",
    "variables": "the text in chat_template_kwargs",
}

Switches = tuple[tuple[str, Any], ...]  # those of a record's variables that may change how a template frames a turn


class UnsureTemplate(Exception):
    """Raised for a template that can't be used. Its argument says why."""


class _Mode(NamedTuple):
    """How the template behaves with one setting of its switches."""

    turns: Turns
    prints_reasoning: bool
    doubt: str | None = None  # why the mask would be wrong
    doubt_about_tools: str | None = None


class _Render(NamedTuple):
    text: str
    stretches: list[Stretch]
    is_defused: bool  # whether the text may hold marks that defused a value
    messages: list[Message]  # in the form that was rendered
    missing: list[Text]
    trimmed: int


class ChatTemplate:
    """Renders conversations, for any number of threads. With `parses`, a spelled control token becomes that token."""

    def __init__(
        self,
        source: str,
        variables: dict[str, Any],
        date: datetime.date,
        controls: Controls,
        *,
        loss: str = "assistant",
        parses: bool = False,
    ) -> None:
        masks = loss != "all"
        self._controls, self._masks, self._only_last, self._parses = controls, masks, loss == "last", parses
        self._bos = variables.get("bos_token")
        try:
            self._plain = Renderer(source, variables, date, shows_owners=False)
            self._renderer = Renderer(source, variables, date, shows_owners=True) if masks else self._plain
        except jinja2.TemplateSyntaxError as error:
            raise UnsureTemplate(f"line {error.lineno} is not valid Jinja ({error.message})") from None
        except (RecursionError, SyntaxError, ValueError) as error:  # Jinja makes Python of it, which has limits
            raise UnsureTemplate(f"it is nested too deeply, or Jinja can't compile it ({error})") from None
        self.names, spelled = self._plain.names, literal_text(source)
        self._forms = Forms(self._plain_text, spelled)
        self._coverage = Coverage(self._plain_text, spelled, self.names)
        self._mode = functools.lru_cache(_CACHED_MODES)(self._learn_mode)
        self._tracer = functools.cache(lambda: Tracer(source, variables, date, shows_owners=masks))
        self._frames = Frames(self._traced, controls)
        self.warnings = list(self._check()) if masks else []

    def segments(self, conversation: Conversation, omitted: tuple[str, ...] = ()) -> Segments:
        """Render a conversation, or raise `BadConversation`. `omitted` is its source's `chat.omit`, for the advice."""
        try:
            return self._frames.filled(conversation) or self._rendered(conversation, omitted)
        except Endless as error:
            raise BadConversation(f"the chat template doesn't finish on it: {error}", "template_rejects") from None

    def _rendered(self, conversation: Conversation, omitted: tuple[str, ...]) -> Segments:
        mode = self._mode(self._switches(conversation.variables or {}))
        return self._segments_of(conversation, self._whole_render(conversation, mode, omitted), mode)

    def _traced(self, conversation: Conversation) -> tuple[Segments, Trace] | None:
        """Render a conversation that has placeholders. Return None unless its usual form is printed whole."""
        with contextlib.suppress(BadConversation, Endless, RecursionError, SyntaxError):  # the tracer nests deeper
            mode, trace = self._mode(self._switches(conversation.variables or {})), self._tracer().start()
            render = self._checked_render(conversation, mode, self._tracer())
            for word in (*mode.turns.headers, *mode.turns.closers):
                trace.note_start(render.text, word)
            for word in mode.turns.endings:
                trace.note_end(render.text, word)
            trace.require(not any(map(self._controls.ends_inside_token, split_at_placeholders(render.text)[0][:-1])))
            if trace.renders == 1 and not render.missing:
                return self._segments_of(conversation, render, mode), trace
        return None

    def _segments_of(self, conversation: Conversation, render: _Render, mode: _Mode) -> Segments:
        if mode.doubt:
            raise BadConversation(f"with its chat_template_kwargs, {mode.doubt}", "unsure_mask")
        if mode.doubt_about_tools and any(m.get("tool_calls") or m["role"] in RESULT_ROLES for m in render.messages):
            raise BadConversation(f"with tools in this chat template, {mode.doubt_about_tools}", "unsure_mask")
        cuts = self._cuts(render.stretches, mode.turns)
        wanted = [message.get("weight") != 0 for message in conversation.messages if message["role"] == "assistant"]
        if self._only_last:
            wanted[:-1] = [False] * len(wanted[:-1])
        if self._masks and not all(wanted):
            cuts = _with_loss_on(wanted, cuts)
        return Segments(self._controls.document(render.text, cuts, is_defused=render.is_defused), render.trimmed)

    def _plain_text(self, conversation: Conversation) -> str:
        return _text(self._plain.render(conversation))

    def _cuts(self, stretches: list[Stretch], turns: Turns) -> Cuts:
        if not self._masks:
            return loss_mask.merged([0, sum(len(text) for _, text in stretches)])
        return loss_mask.merged(loss_mask.marked_cuts(stretches) if self._renderer.has_marks else turns.cuts(stretches))

    def _parts(self, stretches: list[Stretch], turns: Turns) -> list[Part]:
        return loss_mask.parts_of(_text(stretches), self._cuts(stretches, turns))

    def _defused_form(self, form: Conversation) -> Conversation:
        """Return the conversation with its control tokens broken up, or the same object if it spells none."""
        messages, tools, variables = form
        new = list(map(self._defused, messages))
        if (tools or variables) and self._controls.may_need_defusing((tools, variables)):
            defused = self._controls.defused
            own = variables and {name: defused(value) for name, value in variables.items()}
            return Conversation(new, tools and defused(tools), own)
        return form if new == messages else Conversation(new, tools, variables)

    def _defused(self, message: Message) -> Message:
        """Break up the control tokens that a message spells. An answer keeps those that aren't special.

        It also keeps those of a reasoning block at its start, since that is how most data sets store one.
        """
        is_answer = message["role"] == "assistant"
        controls = self._controls.in_answers if is_answer else self._controls
        content = message.get("content")
        if type(content) is str and len(message) == 2:
            text = _defused_answer(content, controls) if is_answer else controls.defused_text(content)
            return message if text is content else message | {"content": text}
        if not controls.may_need_defusing(message):
            return message
        new: Message = controls.defused(message)
        if is_answer and content and not any(map(message.get, REASONING_FIELDS)):
            if type(content) is str:
                new["content"] = _defused_answer(content, controls)
            elif content[0]["type"] == "text":
                new["content"][0]["text"] = _defused_answer(content[0]["text"], controls)
        return new

    def _renders(
        self, conversation: Conversation, renderer: Renderer, prompts: bool = False
    ) -> Iterator[tuple[Conversation, list[Stretch], bool]]:
        """Yield each form that the template takes, its output, and whether it was defused. Raise if there is none."""
        failure, has_rendered = "", False
        for given in self._forms.of(conversation):
            form = given if self._parses else self._defused_form(given)
            try:
                stretches = renderer.render(form, prompts=prompts)
            except (MemoryError, Endless):
                raise
            except Exception as error:  # a template can raise anything
                failure = failure or str(error)  # the error itself would hold this frame, and the block, in a cycle
            else:
                has_rendered = True
                yield form, stretches, form is not given
        if not has_rendered:
            raise BadConversation(f"the chat template rejects it: {failure:.300}", "template_rejects")

    def _checked_render(self, conversation: Conversation, mode: _Mode, renderer: Renderer) -> _Render:
        """Return the render of the first form that reaches the output whole, or else of the one that loses least."""
        renders = []
        for form, stretches, is_defused in self._renders(conversation, renderer):
            output = _text(stretches)
            if not (missing := self._coverage.missing(form, output)):
                return _Render(output, stretches, is_defused, form.messages, missing, 0)
            trimmed = {text.message for text in missing if _is_trimmed(text, form.messages, mode)}
            missing = [text for text in missing if not _is_trimmed(text, form.messages, mode)]
            renders.append(_Render(output, stretches, is_defused, form.messages, missing, len(trimmed)))
            if not missing:
                return renders[-1]
        return min(renders, key=lambda render: len({text[:2] for text in render.missing}))

    def _whole_render(self, conversation: Conversation, mode: _Mode, omitted: tuple[str, ...]) -> _Render:
        """Return a render that leaves nothing out, or raise an error that says what can be done."""
        try:
            render = self._checked_render(conversation, mode, self._renderer)
        except BadConversation as error:
            choices = ({*rejected, *more} for more in _OFTEN_UNPRINTED for rejected in _OFTEN_REJECTED)
            setting = self._working_omit(conversation, mode, omitted, choices)
            advice = f" (it takes the rest with {setting})" if setting else ""
            raise BadConversation(f"{error.args[0]}{advice}", error.reason) from None
        if not render.missing:
            return render
        firsts: dict[str, Text] = {}
        for text in render.missing:
            firsts.setdefault(text.kind, text)
        what = " and ".join(_SHOWN[text.kind] + _place(text, render.messages) for text in firsts.values())
        tried = [{*firsts, *more} for more in _WITH_CALLS if firsts.keys() <= set(KINDS)]
        setting = self._working_omit(conversation, mode, omitted, tried)
        raise BadConversation(
            f"the chat template doesn't print {what}. Set tokenizer.chat_template to a template that does, or "
            + (f"leave that out with {setting}" if setting else "change the record"),
            TEMPLATE_OMITS,
        )

    def _working_omit(
        self, conversation: Conversation, mode: _Mode, omitted: tuple[str, ...], choices: Iterable[Collection[str]]
    ) -> str | None:
        """Return the setting for the first choice of kinds without which the conversation is printed whole."""
        for kinds in choices:
            rest = without(conversation, kinds, Counter())
            with contextlib.suppress(BadConversation):
                if rest != conversation and not (
                    rest.messages and self._checked_render(rest, mode, self._renderer).missing
                ):
                    names = ", ".join(kind for kind in KINDS if kind in kinds or kind in omitted)
                    return f"chat.omit: [{names}] on the source"
        return None

    def _switches(self, variables: dict[str, Any]) -> Switches:
        def is_switch(value: Any) -> bool:
            return isinstance(value, int | float) or (isinstance(value, str) and value.isidentifier())

        return tuple((name, value) for name, value in variables.items() if name in self.names and is_switch(value))

    def _probe(self, switches: Switches, made_up: Conversation, prompts: bool = False) -> list[Stretch]:
        return next(self._renders(made_up._replace(variables=dict(switches)), self._renderer, prompts))[1]

    def _learn_mode(self, switches: Switches) -> _Mode:
        render = functools.partial(self._probe, switches)
        prints_reasoning = loss_mask.prints_reasoning(render)
        if not self._masks:
            return _Mode(Turns(), prints_reasoning)
        turns = loss_mask.learn_turns(render, self._controls, self._bos)
        doubts = (next(self._faults(all_kinds, switches, turns), None) for all_kinds in loss_mask.ALL_PROBES)
        return _Mode(turns, prints_reasoning, *doubts)

    def _check(self) -> Iterator[str]:
        """Raise `UnsureTemplate` if the mask would be wrong, and yield the warnings."""
        mode = self._mode(())
        try:
            parts = self._parts(self._probe((), loss_mask.probe("ua")), mode.turns)
        except BadConversation as error:
            raise UnsureTemplate(f"on one question with its answer, {error}") from None
        if mode.doubt:
            raise UnsureTemplate(mode.doubt)
        if mode.doubt_about_tools:
            yield f"with tools, {mode.doubt_about_tools}, so such conversations are bad records"
        if loss_mask.lacks_end(parts):
            yield "no end token with loss follows the last answer, so a model may not learn to stop"

    def _faults(self, all_kinds: tuple[str, ...], switches: Switches, turns: Turns) -> Iterator[str]:
        for kinds in all_kinds:
            try:
                form, stretches, _ = next(
                    self._renders(loss_mask.probe(kinds)._replace(variables=dict(switches)), self._renderer)
                )
                parts = self._parts(stretches, turns)
            except BadConversation as error:
                yield from [str(error)] * (error.reason == "unsure_mask")
                continue
            if "".join(text for text, _ in parts) != self._plain_text(form):
                yield "it changes the text of a generation block after making it"
            yield from loss_mask.faults(parts, kinds, has_marks=self._renderer.has_marks)


def _text(stretches: list[Stretch]) -> str:
    return "".join([text for _, text in stretches])


def _defused_answer(text: str, controls: Controls) -> str:
    if "<" not in text:  # the fastest search that Python has
        return controls.defused_text(text)
    opening, thought, closing, rest = split_reasoning(text)
    return opening + controls.defused_text(thought) + closing + controls.defused_text(rest)


def _is_trimmed(text: Text, messages: list[Message], mode: _Mode) -> bool:
    """Whether a missing text is earlier reasoning that the template leaves out by design, as it does in use."""
    if text.kind != "reasoning" or text.message is None:
        return False
    message, later = messages[text.message], (messages[n] for n in range(text.message + 1, len(messages)))
    is_known = mode.prints_reasoning or not any(map(message.get, REASONING_FIELDS))  # or it was cut from the content
    return is_known and any(each["role"] in ("user", "assistant") for each in later)


def _place(text: Text, messages: list[Message]) -> str:
    """Number a message among those of its role, since others may have been added or left out."""
    if text.message is None:
        return ""
    groups = {"system message": SYSTEM_ROLES, "tool result": RESULT_ROLES, "answer": ("assistant",)}
    role = messages[text.message]["role"]
    name, roles = next(((name, own) for name, own in groups.items() if role in own), ("user message", (role,)))
    return f" of {name} {sum(message['role'] in roles for message in messages[: text.message + 1])}"


def _with_loss_on(wanted: list[bool], cuts: Cuts) -> Cuts:
    """Take the loss off the answers that are not wanted. `wanted` has a value for each answer."""
    if len(cuts) != 2 * len(wanted):
        raise BadConversation(
            "an answer is to have no loss, but the chat template doesn't keep answers apart", "unsure_mask"
        )
    return [cut for number, cut in enumerate(cuts) if wanted[number // 2]]
