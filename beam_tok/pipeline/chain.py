"""Loading a plan's steps and running them on a block, for workers, `plan`, `preview`, `verify` and the report."""

import contextlib
import functools
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Self

from beam_tok.block import Block
from beam_tok.config.values import Condition
from beam_tok.corpus.step import Corpus, CorpusStep, Tokenizing, decide_in_memory
from beam_tok.curation.run_step import Link, Meter, run_step, unmetered, with_dropped_masked
from beam_tok.curation.steps.where import only_when
from beam_tok.output.folder import Folder
from beam_tok.pipeline.plan.model import Draft, Plan
from beam_tok.pipeline.plan.workspace import Workspace


class Chain:
    """Each step is loaded when it is first needed, and only once, however many sources or threads use it.

    `step_file` gives a local path for one of the steps' files, by its stored name.
    """

    def __init__(
        self, plan: Plan, workspace: Workspace, step_file: Callable[[str], str], tokenizing: Tokenizing | None = None
    ) -> None:
        self._plan, self._workspace, self._step_file, self._tokenizing = plan, workspace, step_file, tokenizing
        self._links: dict[str, Link] = {}
        self._corpora: dict[str, Corpus] = {}
        self._lock = threading.Lock()

    @classmethod
    def of_run(cls, plan: Plan, workspace: Workspace, copies: Folder, tokenizing: Tokenizing | None = None) -> Self:
        """Return the chain of a stored plan. If the output is remote, the steps' files are fetched into `copies`."""
        return cls(plan, workspace, functools.partial(workspace.step_file, copies=copies), tokenizing)

    @classmethod
    @contextlib.contextmanager
    def of_draft(cls, draft: Draft) -> Iterator[Self]:
        """Yield a chain for trying the steps without an output. Its files lie in a temporary folder."""
        with tempfile.TemporaryDirectory(prefix="beam-tok-", ignore_cleanup_errors=True) as temporary:
            folder = Folder.at(temporary)
            for name, content in draft.step_files.items():
                folder.write(name, content)
            yield cls(draft.plan, Workspace(folder, "trial"), folder.url_of)

    def corpus(self, name: str) -> Corpus:
        """Return a corpus step's view of the run, by the step's name in the list."""
        if name not in self._corpora:
            plan, workspace = self._plan, self._workspace
            stores = (
                workspace.sketches(plan, name),
                workspace.scratch.below(name),
                workspace.decisions(plan).below(name),
            )
            self._corpora[name] = Corpus(plan, plan.blocks, *stores, self.corpus, self._tokenizing)
        return self._corpora[name]

    def decide_on_sample(self, blocks: Sequence[Block], label: str) -> None:
        """If the step is a corpus step, have it decide as if these blocks of one source were the whole corpus."""
        listed = self._plan.listed(blocks[0].key.source)[label] if blocks else None
        if listed and isinstance(listed.step, CorpusStep):
            self._corpora[listed.name] = replace(self.corpus(listed.name), blocks=1)
            decide_in_memory(listed.step, self._corpora[listed.name], blocks)

    def link(self, block: Block, label: str) -> Link:
        """Return a step of the block's source, ready to run on that block."""
        step, _, name = self._plan.listed(block.key.source)[label]
        if isinstance(step, CorpusStep):
            apply, corpus = step.apply, self.corpus(name)
            return Link(label, lambda documents: apply(block.with_table(documents), corpus), step.only_rewrites)
        with self._lock:
            if step.identity not in self._links:
                stored = self._plan.sources[block.key.source].step_files.get(label, {})
                judge = step.load({key: self._step_file(file) for key, file in stored.items()})
                when = list(map(Condition.parse, step.when))
                self._links[step.identity] = Link(label, only_when(when, judge), step.only_rewrites, step.masks)
        return self._links[step.identity]._replace(label=label)

    def run(self, block: Block, labels: Iterable[str], meter: Meter = unmetered) -> Block:
        steps = self._plan.steps(block.key.source)
        for label in labels:
            link = self.link(block, label)
            if not steps[label].curates:  # such a step only adds our own columns, and has nothing to count
                for name, values in link.judge(block.table).columns.items():
                    block = block.with_column(name, values)
                continue
            block = run_step(block, link, meter)
            if steps[label].masks:
                block = with_dropped_masked(block, link)
        return block
