"""Building one checked config from a file, flags, overrides and the environment variables in its paths."""

import os
import re
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, get_origin

from pydantic import BaseModel, ValidationError

from beam_tok.config.declarations import is_declared_path, section_in
from beam_tok.config.settings import Config
from beam_tok.config.values import is_dotted
from beam_tok.config.yaml_text import MAX_CHARACTERS, MAX_DEPTH, parse_yaml
from beam_tok.errors import ConfigError, listed, suggest
from beam_tok.storage import Storage, absolute
from beam_tok.storage.secrets import HIDDEN, hide_secret, redact_urls

_VARIABLE = re.compile(r"\$\$\{|\$\{(?:([A-Za-z_][A-Za-z0-9_]*)\})?")
_SECRET_VARIABLE = re.compile(r"(secret|password|passwd|token|signature|(api|access|secret|private)_?key)$", re.I)


def expand_path(path: str, setting: str) -> str:
    """Replace each variable in a path by its value. `setting` names the path in errors."""
    secrets = {}

    def value_of(match: re.Match[str]) -> str:
        if match[0] == "$${":
            return "${"
        if not (name := match[1]):
            raise ConfigError(f'{setting} has a "${{" that starts no variable. Write ${{NAME}}, or $${{ for that text.')
        if not (value := os.environ.get(name)):
            raise ConfigError(
                f"{setting} uses the environment variable {name}, which is {'not set' if value is None else 'empty'}. "
                f"Set it; or, if the path is spelled that way, write $${{{name}}}."
            )
        if _SECRET_VARIABLE.search(name):
            secrets[name] = value
        return value

    expanded = _VARIABLE.sub(value_of, path)
    if shown := next((name for name, value in secrets.items() if value in redact_urls(expanded)), None):
        raise ConfigError(
            f"{setting} would show the secret {shown}, since paths are logged and stored. "
            f"Give it in storage_options as env:{shown}; or, if it is no secret, rename the variable."
        )
    return expanded


def expand_paths(settings: dict[str, Any]) -> dict[str, Any]:
    return dict(_with_paths_changed(settings, (), expand_path))


def escape_paths(settings: dict[str, Any]) -> dict[str, Any]:
    """Return settings that `expand_paths` turns back into these."""
    return dict(_with_paths_changed(settings, (), lambda path, _: path.replace("${", "$${")))


def _with_paths_changed(value: Any, keys: tuple[Any, ...], change: Callable[[str, str], str]) -> Any:
    if len(keys) > MAX_DEPTH:
        return value
    if isinstance(value, Mapping):
        return {key: _with_paths_changed(item, (*keys, key), change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_paths_changed(item, (*keys, index), change) for index, item in enumerate(value)]
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if isinstance(text, str) and "${" in text and _is_path([key for key in keys if isinstance(key, str)], text):
        return change(text, hide_secret(".".join(map(str, keys))))
    return value


def _is_path(names: list[str], text: str) -> bool:
    """Whether the text is a path. `names` are the parts of its dotted key, without positions in lists."""
    own = names[1:] if names[:1] == ["sources"] else names
    step = own[1] if own[:1] == ["curate"] and len(own) > 2 else None
    if own[:3] == ["filter", "custom", "args"] or (step and is_dotted(step)):
        # Nothing declares which arguments of the user's code are paths, so these are the ones that look like it.
        return "/" in text and text.split() == [text]
    if step:
        # The steps import the config, so they can only be imported here, once a step's setting holds a variable.
        from beam_tok.pipeline.steps import STEPS, step_class

        known = step.strip().lower().replace("-", "_")
        return known in STEPS and is_declared_path(step_class(known), own[2:])
    is_jinja = names[-1:] == ["chat_template"] and ("{{" in text or "{%" in text)
    return is_declared_path(Config, names) and not is_jinja


Path = str | os.PathLike[str]
ConfigSource = Config | Mapping[str, Any] | Path | None

# What a section means when it is given as one word.
_SHORT_FORMS = {"tokenizer": "path", "sources": "path", "against": "path", "custom": "path", "dedup": "method"}
_BOUNDS = {
    "greater_than_equal": "set it to {ge:,} or more",
    "greater_than": "set it to more than {gt:g}",
    "less_than_equal": "set it to {le:,} or less",
    "less_than": "set it to less than {lt:g}",
}


def load_config(
    config: ConfigSource = None,
    *,
    input: Path | Sequence[Path] | None = None,
    output: Path | None = None,
    tokenizer: Path | None = None,
    seq_len: int | str | None = None,
    overrides: Sequence[str] | Mapping[str, Any] = (),
) -> Config:
    """Check a config, given as a YAML file's path or URL, a dict or a `Config`.

    The other arguments override it, as the command's flags do. `overrides` holds "dotted.key=YAML value" strings,
    or maps dotted keys to values. `${NAME}` in a path becomes that environment variable's value, except within a
    `Config`, whose paths are final.
    """
    # The overrides are checked first: after a mistaken `--set KEY VALUE`, VALUE would be taken for the config's path.
    parsed = list(overrides.items() if isinstance(overrides, Mapping) else map(_parse_override, overrides))
    settings = _as_dict(config)
    if input:
        paths = [input] if isinstance(input, str | os.PathLike) else list(input)
        settings["sources"] = [_with_paths(settings.get("sources"), paths)]
    flags = {"output": output, "tokenizer.path": tokenizer, "pack.seq_len": seq_len}
    changes = [(key, value) for key, value in flags.items() if value is not None]
    for key, value in changes + parsed:
        settings = _with_value(settings, key.split("."), value, [])
    where = f"{redact_urls(os.fspath(config))}: " if isinstance(config, str | os.PathLike) else ""
    if key_with_value := next(_keys_with_secrets(settings, []), None):
        raise ConfigError(f'{where}The key "{key_with_value}" holds its value. Put a colon and a space between them.')
    try:
        return Config.model_validate(expand_paths(settings))
    except ValidationError as error:
        raise explained(error, Config, where) from None


def explained(error: ValidationError, root: type[BaseModel], where: str) -> ConfigError:
    """Return an error with one line for each wrong setting. `where` is put before the first line."""
    problems = dict(reversed([_explain(problem, root) for problem in error.errors()]))
    first, *others = list(reversed(problems.values()))[:10]
    return ConfigError(where + first, *others)


def _keys_with_secrets(value: Any, above: list[str]) -> Iterator[str]:
    """Yield the keys that hold a secret because a space is missing: YAML reads `{api_key:abc}` as one key.

    In a section that allows any key, that secret would otherwise be stored and shown.
    """
    if len(above) <= MAX_DEPTH and isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            if (
                item is None
                and {"storage_options", "args", "curate"} & set(above)
                and hide_secret(str(key)) != str(key)
            ):
                yield ".".join([*above, hide_secret(str(key))])
            yield from _keys_with_secrets(item, [*above, str(key)])


def _as_dict(config: ConfigSource) -> dict[str, Any]:
    if isinstance(config, Config):
        return escape_paths(config.model_dump(exclude_unset=True))
    if config is None or isinstance(config, Mapping):
        return dict(config or {})
    if not isinstance(settings := read_yaml(config), dict | None):
        shown = hide_secret(os.fspath(config))
        raise ConfigError(f"{shown} must hold keys and values, such as `output: out/corpus`. Data goes after --input.")
    return settings or {}


def read_yaml(path: Path) -> Any:
    """Return what a YAML file or URL holds, by the rules and within the limits of a config."""
    shown = hide_secret(os.fspath(path))
    try:
        storage, url = Storage(), absolute(os.fspath(path))
        entry = storage.stat(url)
        if entry is None:
            raise ConfigError(f"There is no config file at {shown}. Check the path; data goes after --input.")
        if (entry.size or 0) > MAX_CHARACTERS:
            raise ConfigError(f"{shown} is over 4 MB. Is it data? Pass data with --input.")
        return parse_yaml(storage.read(url).decode("utf-8-sig"), shown)
    except UnicodeDecodeError as error:
        raise ConfigError(f"{shown} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None
    except OSError as error:
        raise ConfigError(f"Can't read the config {shown}: {redact_urls(str(error))}") from None


def _with_paths(sources: Any, paths: list[Path]) -> dict[str, Any]:
    """Return the source for `--input`. It has the settings of the config's source, if there is just one."""
    only = sources[0] if isinstance(sources, list | tuple) and len(sources) == 1 else sources
    kept = dict(only) if isinstance(only, Mapping) else {}
    if kept.pop("dataset", None):
        kept = {key: value for key, value in kept.items() if key not in ("subset", "split", "revision", "data_files")}
    return {**kept, "path": paths}


def _parse_override(override: str) -> tuple[str, Any]:
    key, equals, value = override.partition("=")
    key = key.strip()
    if not equals or not key or key.count(".") > 16 or hide_secret(key) != key:  # a secret may hold the only "="
        raise ConfigError(f'--set takes KEY=VALUE, such as pack.strategy=best_fit, but got "{_key_part(key):.80}".')
    return key, parse_yaml(value, f"The value of {key}")


def _key_part(override: str) -> str:
    """Return the start of a malformed override that is certainly a key. The rest is hidden: it may be a secret."""
    key = re.split(r"[^\w.]", override)[0]
    shown = key if key.partition(".")[0] in Config.model_fields else ""
    return shown if shown == override else shown + override[len(shown) :][: bool(shown)] + HIDDEN


def _with_value(holder: Any, keys: list[str], value: Any, above: list[str]) -> Any:
    """Return a copy of `holder` with the value set under these keys. `above` are the keys that led to `holder`."""
    if not keys:
        return value
    key, dotted = keys[0], ".".join(above)
    if isinstance(holder, str) and above[-2:-1] == ["curate"]:
        holder = {holder: {}}
    if isinstance(holder, Mapping) and above[-2:-1] == ["curate"]:
        key = next((name for name in holder if f"{'.'.join(keys)}.".startswith(f"{name}.")), key)
        keys = [key, *keys[key.count(".") + 1 :]]
    is_list = above == ["sources"] or above[-1:] == ["curate"]
    is_list = is_list or (above[-1:] in (["custom"], ["against"]) and key.isdecimal())
    if is_list or isinstance(holder, list | tuple):
        items = list(holder) if isinstance(holder, list | tuple) else [holder] if holder else []
        names = [_name_of(item, is_step=above[-1] == "curate") for item in items]
        if above[-1] == "curate" and not key.isdecimal():  # by its name, which may hold dots
            key = next((name for name in names if f"{'.'.join(keys)}.".startswith(f"{name}.")), key)
            keys = [key, *keys]
        index = int(key) if key.isdecimal() and len(key) < 9 else names.index(key) if key in names else None
        if index is None or index > len(items):
            raise ConfigError(
                f'{dotted} has no item "{key}". It has {len(items)}; give a number from 0, as in {dotted}.0'
            )
        current = items[index] if index < len(items) else None
        return [*items[:index], _with_value(current, keys[1:], value, [*above, key]), *items[index + 1 :]]
    if isinstance(holder, str) and (short := next((_SHORT_FORMS[k] for k in above[-2:] if k in _SHORT_FORMS), None)):
        holder = {short: holder}
    section = dict(holder) if isinstance(holder, Mapping) else {}
    return {**section, key: _with_value(section.get(key), keys[1:], value, [*above, key])}


def _name_of(item: Any, *, is_step: bool) -> Any:
    if isinstance(item, Mapping):
        return next(iter(item), None) if is_step else item.get("name")
    return item if is_step else None


def _explain(problem: Any, root: type[BaseModel]) -> tuple[str, str]:
    """Turn one of pydantic's findings into the setting's dotted key and a sentence for the user."""
    keys, section = _locate(problem["loc"], root)
    if problem["type"] in ("extra_forbidden", "invalid_key"):
        unknown = hide_secret(str(problem["loc"][-1]))
        dotted = ".".join([*keys, unknown])
        elsewhere = [key for key in setting_keys(root) if key.rpartition(".")[2] == unknown]
        hint = f' Did you mean "{elsewhere[0]}"?' if elsewhere else suggest(unknown, section.model_fields)
        hint = hint or f" The settings here are {listed(section.model_fields, 40)}."
        return dotted, f'Unknown setting "{dotted}".{hint}'
    dotted = ".".join(keys)
    if problem["type"] == "missing":
        return dotted, f"{dotted} is not set; give it."
    given = problem["input"]
    fix = problem["msg"].removeprefix("Value error, ").replace("Input should be", "it must be")
    if problem["type"] in _BOUNDS:
        fix = _BOUNDS[problem["type"]].format(**problem["ctx"])
    elif problem["type"] in ("model_type", "dict_type"):
        fix = "it must hold keys and values"
        if "storage_options" in keys:
            return dotted, f"{dotted}: group storage options by protocol, as in {{s3: {{endpoint_url: ...}}}}."
        fix += f", from {listed(section.model_fields, 6)}" if problem["type"] == "model_type" else ""
    if isinstance(given, Mapping | list | tuple) or {"storage_options", "args", "curate"} & set(keys):
        return dotted, f"{dotted or 'Config'}: {fix}." if dotted or root is Config else f"{fix}."
    return dotted, f"{dotted} is {_shown(given):.100}; {fix}."


def _shown(value: Any) -> str:
    return repr(hide_secret(value)) if isinstance(value, str) else hide_secret(repr(value))


def _locate(location: tuple[Any, ...], root: type[BaseModel] = Config) -> tuple[list[str], type[BaseModel]]:
    """Keep the parts of pydantic's location that the user wrote, and find the section that they lead to."""
    keys: list[str] = []
    section, is_name = root, False
    for part in location:
        if is_name:  # a key of the user's choice, in a mapping whose values are sections
            keys.append(hide_secret(str(part)))
            is_name = False
        elif part in section.model_fields:
            keys.append(part)
            annotation = section.model_fields[part].annotation
            if (inner := section_in(annotation)) is None:
                break
            section, is_name = inner, get_origin(annotation) is dict
        elif isinstance(part, int) and keys and keys[-1] in ("sources", "custom", "against"):
            keys.append(str(part))
    return keys, section


def setting_keys(section: type[BaseModel] = Config) -> list[str]:
    """Return the dotted key of every setting, shallow ones first."""
    keys = list(section.model_fields)
    for name, field in section.model_fields.items():
        if inner := section_in(field.annotation):
            prefix = f"{name}.0" if typing.get_origin(field.annotation) is tuple else name
            keys += [f"{prefix}.{key}" for key in setting_keys(inner)]
    return sorted(keys, key=lambda key: key.count("."))
