"""Generates `configs/schema.json` and the manual's tables of keys. Run it as `python -m tests.config.reference`.

A table follows a comment such as `<!-- keys: mix validation -->`, which names sections of the config, or a step.
"""

import itertools
import json
import re

from beam_tok.config import Config
from beam_tok.config.declarations import fields_along, section_in
from beam_tok.pipeline.steps import STEPS, step_class
from beam_tok.tools.schema import schema_text, settings_of, step_description
from tests.support import ROOT

PAGES = [ROOT / "docs/config.md", ROOT / "docs/steps.md"]
TABLE = re.compile(r"^<!-- keys: (.*) -->\n(?:\n(?:\|.*\n)+)?", re.M)


def first_paragraph(text):
    return text.partition("\n\n")[0]


def shown_default(setting):
    if setting.is_required:
        return "required"
    if setting.default is None:
        return ""
    values = setting.default if isinstance(setting.default, list) else [setting.default]
    words = [value if isinstance(value, str) and value.isprintable() else json.dumps(value) for value in values]
    return f"`{', '.join(word.removesuffix('.0') for word in words)}`"


def settings_under(name, tabled):
    """Return the settings of a step or a section, by the keys that its table shows."""
    if name in STEPS:  # every document step takes `when`, which the page says once
        return {setting.name: setting for setting in settings_of(step_class(name)) if setting.name != "when"}
    if name == "config":
        return {setting.name: setting for setting in settings_of(Config) if setting.name not in tabled}
    *_, field = fields_along(Config, [part for part in name.split(".") if part != "0"])
    return {f"{name}.{setting.name}": setting for setting in settings_of(section_in(field.annotation))}


def rows_of(names, tabled):
    """Return a table's header and rows. Neighbouring settings with the same description share a row."""
    if names == ["curate"]:
        steps = [(f"[`{name}`](#{name})", first_paragraph(step_description(name))) for name in STEPS]
        return ("Step", "What it does"), steps
    settings = [pair for name in names for pair in settings_under(name, tabled).items()]
    rows = []
    for description, group in itertools.groupby(settings, lambda pair: first_paragraph(pair[1].description)):
        keys, alike = zip(*group, strict=True)
        defaults = dict.fromkeys(map(shown_default, alike))
        shown = defaults if len(defaults) == 1 else map(shown_default, alike)
        rows.append((", ".join(f"`{key}`" for key in keys), ", ".join(shown), description))
    return ("Key", "Default", "Meaning"), rows


def with_tables(page):
    tabled = {name.removesuffix(".0") for names in TABLE.findall(page) for name in names.split()}

    def table(match):
        header, rows = rows_of(match[1].split(), tabled)
        lines = [f"| {' | '.join(cell.replace('|', '&#124;') for cell in row)} |\n" for row in (header, *rows)]
        return f"<!-- keys: {match[1]} -->\n\n{lines[0]}{'|---' * len(header)}|\n{''.join(lines[1:])}"

    return TABLE.sub(table, page)


if __name__ == "__main__":
    (ROOT / "configs/schema.json").write_text(schema_text(), encoding="utf-8")
    for path in PAGES:
        path.write_text(with_tables(path.read_text(encoding="utf-8")), encoding="utf-8")
