"""YAML without the traps of version 1.1: `no` stays text, `010` is not eight, and a repeated key is an error."""

import re
from typing import Any, ClassVar

import yaml

from beam_tok.errors import ConfigError
from beam_tok.storage.secrets import hide_secret

MAX_CHARACTERS = 4_000_000
MAX_DEPTH = 32
MAX_VALUES = 200_000

# PyYAML quotes what it found, which may be a secret. Only its names for tokens, and single marks, are kept.
_QUOTED = re.compile(r""" (?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")""")
_HARMLESS = re.compile(r" '(?:<[a-z ]+>|\W|\\t)'")
_HINTS = {
    "'\\t'": "Indent with spaces.",
    "alias": "Put a value that starts with * in quotes.",
    "anchor": "Put a value that starts with & in quotes.",
    "tag": "Put a value that starts with ! in quotes.",
    "cannot start any token": "Put that value in quotes.",
    "block scalar": "Put a value that starts with | or > in quotes.",
    "escape": "Put a value that holds a backslash in single quotes.",
}


class _RepeatedKey(yaml.MarkedYAMLError):
    pass


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    def fetch_flow_collection_start(self, token_class: Any) -> None:
        if self.flow_level >= MAX_DEPTH:  # the scanner's time grows with the square of the depth
            raise yaml.MarkedYAMLError(
                problem=f"it nests more than {MAX_DEPTH} levels deep", problem_mark=self.get_mark()
            )
        super().fetch_flow_collection_start(token_class)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        lines: dict[str, int] = {}
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if not isinstance(key, yaml.ScalarNode) or key.value == "<<":
                continue
            if key.value in lines:
                problem = f'the key "{hide_secret(key.value)}" is repeated from line {lines[key.value]}; keep one'
                raise _RepeatedKey(problem=problem, problem_mark=key.start_mark)
            lines[key.value] = key.start_mark.line + 1
        return super().construct_mapping(node, deep)


for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9]{0,17})",
    "float": r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,2})?|[0-9]+[eE][-+]?[0-9]{1,2})",
    "merge": r"<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"(?:{_pattern})$"), None)


def parse_yaml(text: str, origin: str) -> Any:
    if len(text) > MAX_CHARACTERS:
        raise ConfigError(f"{origin} is over 4 MB. Is it data? Pass data with --input; name many files by a glob.")
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        if root is None:
            return None
        _check_size(root, origin)
        return loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        place = f" line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{origin}{place} is not valid YAML: {_complaint(error, text)}") from None
    except RecursionError:
        raise ConfigError(f"{origin} nests more than {MAX_DEPTH} levels deep. Flatten it.") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ConfigError(f"{origin} line {line} holds a control character. Save it as UTF-8 text.") from None
    # PyYAML raises these when a value doesn't fit its explicit tag, as in `!!int x`. Their texts would show the value.
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, TypeError, OverflowError):
        raise ConfigError(f"{origin} is not valid YAML: a value doesn't fit its tag. {_HINTS['tag']}") from None


def _complaint(error: yaml.MarkedYAMLError, text: str) -> str:
    if isinstance(error, _RepeatedKey):
        return f"{error.problem}."
    problem = _QUOTED.sub(lambda quoted: quoted[0] if _HARMLESS.fullmatch(quoted[0]) else "", error.problem or "")
    problem = re.sub(r", but (?:found|got)$", "", problem)
    hints = [hint for sign, hint in _HINTS.items() if sign in f"{error.context} {problem}"]
    hints += ["Inside { } or [ ], put a path with ${NAME} in quotes."] * ("flow" in str(error.context) and "${" in text)
    hints += ["Replace its no-break spaces with plain ones."] * (":\xa0" in text)
    return " ".join([f"{problem}.", *hints[:1]])


def _check_size(root: yaml.Node, origin: str) -> None:
    """Raise an error if the value is too deep or too large. Aliases can make it so even in a small file."""
    pending, seen = [(root, 0)], 0
    while pending:
        node, depth = pending.pop()
        seen += 1
        if depth > MAX_DEPTH or seen + len(pending) > MAX_VALUES:
            raise ConfigError(
                f"{origin} nests more than {MAX_DEPTH} levels deep, or holds more than {MAX_VALUES:,} values. "
                "Use fewer aliases."
            )
        if isinstance(node, yaml.SequenceNode):
            pending += [(item, depth + 1) for item in node.value]
        elif isinstance(node, yaml.MappingNode):
            pending += [(part, depth + 1) for pair in node.value for part in pair]
