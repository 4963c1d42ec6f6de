"""The settings that make a source one of conversations, or of prompts with completions."""

from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field, JsonValue, field_validator

from beam_tok.config.section import Section
from beam_tok.config.template import parse_template
from beam_tok.config.values import AnyCase, Text, Words

if TYPE_CHECKING:
    from beam_tok.config.source import SourceConfig


# What a record holds for the model, beside the words of the user and the assistant.
KINDS = ("system", "tools", "tool_calls", "text_beside_calls", "tool_results", "reasoning", "variables")


class ChatConfig(Section):
    field: Text = "messages"
    system_field: str = "system"  # empty for none
    loss: Annotated[Literal["assistant", "all"], AnyCase] = "assistant"
    variables: dict[str, JsonValue] = Field(default_factory=dict)
    omit: Words = ()

    @field_validator("variables")
    @classmethod
    def _are_free(cls, variables: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if taken := sorted(variables.keys() & {"messages", "tools", "add_generation_prompt"}):
            raise ValueError(f"{taken[0]} is set for each conversation; remove it")
        return variables

    @field_validator("omit")
    @classmethod
    def _are_kinds(cls, kinds: tuple[str, ...]) -> tuple[str, ...]:
        if unknown := [kind for kind in kinds if kind not in KINDS]:
            raise ValueError(f'"{unknown[0]}" can\'t be left out; choose among {", ".join(KINDS)}')
        return tuple(kind for kind in KINDS if kind in kinds)


def check_parts(source: "SourceConfig") -> None:
    if (source.prompt is None) != (source.completion is None):
        raise ValueError('prompt and completion go together, as in prompt: "Q: {question}", completion: " {answer}"')
    if source.prompt is not None and source.completion is not None:
        if not parse_template(source.prompt).fields + parse_template(source.completion).fields:
            raise ValueError('prompt and completion name no field; write each in single braces, as in "Q: {question}"')
        if not source.completion:
            raise ValueError('completion is empty; give the text to learn, as in " {answer}"')
    if not source.has_parts:
        return
    own = "chat" if source.chat else "prompt"
    others = {
        "prompt": source.chat and source.prompt is not None,
        "template": source.template is not None,
        "text_field": source.text_field != ("text",),
        "extract": source.extract not in (None, "none"),
    }
    if other := next((setting for setting, is_set in others.items() if is_set), None):
        raise ValueError(f"{own} and {other} both say what the text is; keep one")
    if source.fim:
        raise ValueError(f"fim rearranges plain text, so it can't go with {own}; keep one")
