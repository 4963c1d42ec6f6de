"""Encoding conversations as ids with a loss mask."""

import contextlib
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

import jinja2

from beam_tok.arrays import Mask
from beam_tok.block import TEMPLATE_OMITS, Tokens
from beam_tok.config.source import ChatConfig
from beam_tok.errors import ConfigError, suggest
from beam_tok.output.manifest import TokenizerInfo
from beam_tok.tokens.chat.files import Chat
from beam_tok.tokens.chat.frames import Segments
from beam_tok.tokens.chat.loss_mask import Controls, probe
from beam_tok.tokens.chat.messages import BadConversation, Conversation
from beam_tok.tokens.chat.sandbox import Endless, literal_text
from beam_tok.tokens.chat.template import ChatTemplate, UnsureTemplate
from beam_tok.tokens.segments import Failure, SegmentEncoder, added_tokens

_BARRED = re.compile(r"<[|｜].+[|｜]>")  # templates also build these from pieces, such as a role
_NO_ANSWER = Failure("nothing_to_learn", "it has no assistant's message to learn from")


class Conversations(NamedTuple):
    """Encoded conversations, with the number of answers in each whose reasoning the template trimmed."""

    tokens: Tokens
    mask: Mask
    failures: dict[int, Failure]
    trimmed: dict[int, int]  # by the conversation's index, where it isn't 0


def _markers(chat: Chat, tokens: Collection[str]) -> list[str]:
    """Return the added tokens that the templates write. Whitespace and words are text, even as added tokens."""
    spelled = "\0".join(chat.variables.values())
    for source in chat.templates.values():
        with contextlib.suppress(jinja2.TemplateSyntaxError, RecursionError, ValueError):  # reported on loading
            spelled += "\0" + literal_text(source)
    tags = (token for token in tokens if len(token.strip()) > 1 and not token.strip().isalnum())
    return [token for token in tags if token in spelled or _BARRED.fullmatch(token)]


def load_templates(
    chat: Chat, controls: Controls, settings: ChatConfig, *, parses: bool = False
) -> dict[str, ChatTemplate]:
    """Compile the templates, and raise an error for one whose loss mask would not be reliable."""
    variables = chat.variables | settings.variables
    try:
        return {
            name: ChatTemplate(source, variables, chat.date, controls, loss=settings.loss, parses=parses)
            for name, source in chat.templates.items()
        }
    except Endless as error:
        raise ConfigError(
            f"The chat template doesn't finish on a short conversation: {error}. "
            "Set tokenizer.chat_template to a corrected copy."
        ) from None
    except UnsureTemplate as error:
        raise ConfigError(
            f"The chat template can't be used: {error}. Set tokenizer.chat_template to a sound copy with "
            "{% generation %} and {% endgeneration %} around what the assistant says, or set chat.loss: all."
        ) from None


class ChatEncoder:
    """Encodes conversations, for any number of threads. Making one checks the template, so the launcher does too."""

    def __init__(self, info: TokenizerInfo, content: bytes, chat: Chat, settings: ChatConfig) -> None:
        self._encoder = SegmentEncoder(info, content, _markers(chat, added_tokens(info, content)))
        self._templates = load_templates(chat, self._encoder.controls, settings, parses=info.special_tokens == "parse")
        self._needs_answer, self._omitted = settings.loss != "all", settings.omit
        doubts = dict.fromkeys(warning for template in self._templates.values() for warning in template.warnings)
        self.warnings = [
            f"In the chat template, {doubt}. To change that, set tokenizer.chat_template." for doubt in doubts
        ]
        names = {name for template in self._templates.values() for name in template.names}
        self.warnings += [
            f'The chat template has no variable "{name}", so chat.variables.{name} has no effect.{suggest(name, names)}'
            for name in settings.variables
            if name not in names
        ]
        failure = self.encode([probe("ua")]).failures.get(0)
        if failure and failure.reason == TEMPLATE_OMITS:
            raise ConfigError(
                "The chat template doesn't print all of one question with its answer. "
                "Set tokenizer.chat_template to a template that does."
            )
        if failure and failure.reason != "template_rejects":
            raise ConfigError(
                f"The chat template doesn't fit the tokenizer {info.name}: on one question with its answer, "
                f"{failure.message}. Use the template's own tokenizer, or set tokenizer.chat_template."
            )

    def encode(self, conversations: Sequence[Conversation]) -> Conversations:
        """Return the template's ids, with no BOS or EOS added."""
        made = list(map(self._segments, conversations))
        masked = self._encoder.encode_documents([each if isinstance(each, Failure) else each.document for each in made])
        trimmed = {row: each.trimmed for row, each in enumerate(made) if isinstance(each, Segments) and each.trimmed}
        return Conversations(*masked, trimmed)

    def _segments(self, conversation: Conversation) -> Segments | Failure:
        if self._needs_answer and "assistant" not in [message["role"] for message in conversation.messages]:
            return _NO_ANSWER
        name = "tool_use" if conversation.tools is not None and "tool_use" in self._templates else "default"
        try:
            return self._templates[name].segments(conversation, self._omitted)
        except BadConversation as error:
            return Failure(error.reason, error.args[0])
