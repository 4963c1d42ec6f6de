"""Rendering an HTML page with every value escaped, and writing it without replacing a user's file."""

import contextlib
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import jinja2
from markupsafe import Markup

from beam_tok.config.values import format_size
from beam_tok.errors import ConfigError, RunError, counted, printable, share
from beam_tok.languages import english_name
from beam_tok.output.folder import Folder
from beam_tok.output.ownership import Status, page_status, page_with_record
from beam_tok.storage import Storage, absolute, is_local
from beam_tok.storage.secrets import redact_urls
from beam_tok.tools.inspect.output import own_places, place_of

_COLOURS = 8  # the number of colours in style.css
_LARGEST_PAGE = 256 * 10**6  # no page of ours is larger, so no more is read of a file that is in the way


def render_page(package: str, names: Iterable[str], /, **values: Any) -> str:
    """Render the package's page.html. `names` are the sources' names, in the order in which they get colours."""
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader(name, ".") for name in (package, __package__)]),
        autoescape=True,
        finalize=_visible,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        exact="{:,}".format, brief=_brief, size=format_size, share=share, width=_width, per=_per, counted=counted
    )
    environment.filters.update(language_name=english_name)
    colours = {name: f"c{number % _COLOURS}" for number, name in enumerate(names)}
    return environment.get_template("page.html").render(colours=colours, **values)


def _visible(value: Any) -> Any:
    """Replace the characters that a page can't show, in every string that isn't markup."""
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _brief(number: float) -> str:
    """Format a number with three digits and a unit, as in 12.3M. One below 10,000 is shown in full."""
    if number < 10_000:
        return f"{number:,}"
    for unit in ("", "k", "M", "B", "T"):
        if number < 999.5 or unit == "T":
            break
        number /= 1000
    return f"{number:.3g}{unit}" if number < 999.5 else f"{number:,.0f}{unit}"


def _width(part: float, whole: float) -> str:
    return f"{part / (whole or 1):.3%}"


def _per(amount: int, count: int) -> str:
    return f"{amount / count:,.2f}" if count else "–"


@dataclass(frozen=True)
class Target:
    """The file that a page is written to."""

    url: str
    noun: str  # "report" or "preview", for messages
    takes_empty_file: bool  # whether an empty file may be replaced

    @classmethod
    def at(cls, to: str | os.PathLike[str], noun: str, *, takes_empty_file: bool = False) -> "Target":
        url = absolute(os.fspath(to))
        if not url.lower().endswith((".html", ".htm")) or (is_local(url) and os.path.isdir(url)):
            raise ConfigError(f"The {noun} can't be written to {redact_urls(url)}. Give a file that ends in .html.")
        return cls(url, noun, takes_empty_file)

    def check_outside(self, output: Folder) -> None:
        """Raise an error if the file would lie in one of the output's own folders."""
        if place_of(self.url).startswith(own_places(output)):
            raise ConfigError(
                f"{redact_urls(self.url)} lies among the data files, where readers would trip over it. "
                "Give another folder."
            )

    def check_free(self, storage: Storage, inputs: Callable[[], Collection[str]]) -> None:
        """Raise an error if there is a file that may not be replaced.

        Only an unchanged page of ours may be, and only if the run doesn't read it. `inputs` returns the real paths of
        the files that the run reads.
        """
        with self._explaining():
            if storage.stat(self.url) is None:
                is_free = not (is_local(self.url) and os.path.exists(self.url))
            else:
                page = storage.read(self.url, 0, _LARGEST_PAGE)
                is_ours = page_status(page) is Status.OURS if page else self.takes_empty_file
                is_free = is_ours and place_of(self.url) not in inputs()
        if not is_free:
            raise ConfigError(
                f"{redact_urls(self.url)} is not a {self.noun} of beam-tok's, or was edited or read by the run since, "
                "so it is not replaced. Move it, or give another --to."
            )

    def write(self, page: str, storage: Storage, inputs: Callable[[], Collection[str]]) -> None:
        self.check_free(storage, inputs)
        # The file that a link points to is replaced, so that the link stays.
        url = os.path.realpath(self.url).replace(os.sep, "/") if is_local(self.url) else self.url
        with self._explaining():
            storage.write(url, page_with_record(page.encode()), temporary_folder=url.rpartition("/")[0] or "/")

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            problem = error.strerror or redact_urls(str(error))
            raise RunError(
                f"Can't write {redact_urls(self.url)}: {problem}. Check your access, or give another."
            ) from error
