"""What a rule measured in a dropped document. A run saves only the reason, so the step is asked again."""

import contextlib
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from beam_tok.blocks import Block, BlockKey
from beam_tok.curation.step import Finding, Judge, Step
from beam_tok.errors import BeamTokError
from beam_tok.inspection.output import Output
from beam_tok.pipeline.chain import Chain
from beam_tok.plan.model import Plan
from beam_tok.plan.workspace import Workspace
from beam_tok.shards.folder import Folder

# Never a user's step: looking at an output must not run code that the output names.
_ASKED = {
    *("filter.length", "filter.languages", "decontaminate", "code"),
    *("c4", "fineweb_quality", "gopher_quality", "gopher_repetition"),
}
_LARGEST_FILES = 100 * 10**6  # of one step
_LONGEST_TEXT = 10**6


class Measurer:
    """A step's remote files are fetched into `copies`."""

    def __init__(self, output: Output, copies: str) -> None:
        self._output, self._copies = output, copies
        self._judges: dict[str, Judge | None] = {}

    def finding(self, saved: Mapping[str, Any]) -> Finding | None:
        """None unless a step drops the saved text again, for the same reason."""
        name, reason, text = saved["source"], saved["reason"], saved["text"]
        source, plan = self._output.manifest.sources.get(name), self._output.plan
        if not (source and plan and name in plan.sources and text) or len(text) > _LONGEST_TEXT:
            return None
        document = pa.table({key: pa.array([saved[key]], pa.large_string()) for key in ("id", "text", "source")})
        with contextlib.suppress(BeamTokError, OSError):  # the page can do without a missing extra or file
            steps = plan.steps(name)
            for label in (step.name for step in source.steps if reason in step.dropped and step.name in steps):
                outcome = judge(document) if (judge := self._judge(plan, name, label, steps[label])) else None
                if outcome and outcome.explain and reason in outcome.drops and outcome.drops[reason][0]:
                    return outcome.explain(reason, 0)
        return None

    def _judge(self, plan: Plan, name: str, label: str, step: Step) -> Judge | None:
        if step.name not in _ASKED or step.reads:  # the fields that it read were not saved
            return None
        if step.identity not in self._judges:
            self._judges[step.identity] = None
            folder = self._output.folder
            workspace = Workspace(folder, plan.run)
            paths = (workspace.path(f"files/{own}") for own in plan.sources[name].step_files.get(label, {}).values())
            entries = (folder.storage.stat(folder.url_of(path)) for path in paths)
            if sum(entry.size or 0 for entry in entries if entry) <= _LARGEST_FILES:
                chain = Chain.of_run(plan, workspace, Folder.at(self._copies))
                self._judges[step.identity] = chain.link(Block(BlockKey(name, 0, 0), pa.table({})), label).judge
        return self._judges[step.identity]
