"""Loading a plan's steps and running them on a block, for workers, `plan`, `preview`, `verify` and the report."""

import contextlib
import functools
import itertools
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Self

import pyarrow as pa

from beam_tok.block import Block
from beam_tok.config.values import Condition
from beam_tok.corpus.step import Corpus, CorpusStep, Tokenizing, decide_in_memory
from beam_tok.curation.columns import texts_of
from beam_tok.curation.device_step import DeviceStep, count_gpus
from beam_tok.curation.run_step import Link, Meter, run_step, split_judge, unmetered, with_dropped_masked, without_drops
from beam_tok.curation.step import Judge, Outcome, Step
from beam_tok.curation.steps.where import only_when
from beam_tok.output.folder import Folder
from beam_tok.pipeline.outcomes import Outcomes, Request
from beam_tok.pipeline.plan.cache_keys import cache_folder, outcomes_folder
from beam_tok.pipeline.plan.model import Draft, Plan
from beam_tok.pipeline.plan.workspace import Workspace
from beam_tok.storage import is_local
from beam_tok.storage.store import Store
from beam_tok.storage.streaming import StreamedFile


class _Files(Mapping[str, str]):
    """The local paths of a step's files, by name. A file is fetched and checked only when its path is asked for."""

    def __init__(self, stored: Mapping[str, str], step_file: Callable[[str], str]) -> None:
        self._stored, self._step_file = stored, functools.cache(step_file)

    def __getitem__(self, name: str) -> str:
        return self._step_file(self._stored[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)


class Chain:
    """Each step is loaded when it is first needed, and only once, however many sources or threads use it.

    `step_file` gives a local path for one of the steps' files, by its stored name.
    """

    def __init__(
        self, plan: Plan, workspace: Workspace, step_file: Callable[[str], str], tokenizing: Tokenizing | None = None
    ) -> None:
        self._plan, self._workspace, self._step_file, self._tokenizing = plan, workspace, step_file, tokenizing
        self._judges: dict[str, Judge] = {}
        self._corpora: dict[str, Corpus] = {}
        self._lock = threading.Lock()

    @classmethod
    def of_run(cls, plan: Plan, workspace: Workspace, copies: Folder, tokenizing: Tokenizing | None = None) -> Self:
        """Return the chain of a stored plan. If the output is remote, the steps' files are fetched into `copies`."""
        return cls(plan, workspace, functools.partial(workspace.step_file, copies=copies), tokenizing)

    @classmethod
    @contextlib.contextmanager
    def of_draft(cls, draft: Draft) -> Iterator["Chain"]:
        """Yield a chain for trying the steps without an output. Its files lie in a temporary folder."""
        with tempfile.TemporaryDirectory(prefix="beam-tok-", ignore_cleanup_errors=True) as temporary:
            folder = Folder.at(temporary)

            def step_file(name: str) -> str:
                if not isinstance(content := draft.step_files[name], StreamedFile):
                    folder.write(name, content)
                elif is_local(content.url):
                    return content.url
                else:
                    folder.copy_in(name, content)
                return folder.url_of(name)

            yield _TrialChain(draft.plan, Workspace(folder, "trial"), functools.cache(step_file))

    def corpus(self, name: str) -> Corpus:
        """Return a corpus step's view of the run, by the step's name in the list."""
        if name not in self._corpora:
            plan, workspace = self._plan, self._workspace
            stores = (
                workspace.sketches(plan, name),
                workspace.scratch.below(name),
                self._lasting(workspace.decisions(plan).below(name)),
            )
            self._corpora[name] = Corpus(plan, plan.full_blocks, *stores, self.corpus, self._tokenizing)
        return self._corpora[name]

    def outcomes(self, name: str) -> Outcomes:
        """Return a device step's stored outcomes, by the step's name in the list."""
        plan, workspace = self._plan, self._workspace
        shared = cache_folder(plan, workspace.folder.storage)
        cache = Store(shared).below(outcomes_folder(plan, name)) if shared else None
        stores = self._lasting(workspace.outcomes.below(name)), workspace.decisions(plan).below(name)
        return Outcomes(plan.device_steps[name].title, *stores, cache)

    def _lasting(self, store: Store) -> Store:
        """Have a run's worker mark the damage that it finds, so that the next launch repairs it. Tools only read."""
        return replace(store, empties_lost=self._tokenizing is not None)

    def needs_pass(self, name: str) -> bool:
        """Tell whether the step with this name in the list has a pass of its own that no launch has finished."""
        if name in self._plan.deciding:
            return not self._plan.deciding[name].is_decided(self.corpus(name))
        return self._plan.has_pass(name) and not self.outcomes(name).is_complete()

    def files(self, name: str) -> Mapping[str, str]:
        """Return the local paths of a step's files, by the step's name in the list."""
        source, label = self._plan.place_of(name)
        return _Files(source.step_files.get(label, {}), self._step_file)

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
        judge = self._device_judge(step, name, block) if isinstance(step, DeviceStep) else self._loaded(step, name)
        return Link(label, self._restricted(judge, step, block), step.only_rewrites, step.masks)

    def _restricted(self, judge: Judge, step: Step, block: Block) -> Judge:
        """Have a judge follow the step's `when`, and drop no document of a reference."""
        judge = without_drops(judge) if self._plan.config.is_reference(block.key.source) else judge
        return only_when(list(map(Condition.parse, step.when)), judge)

    def _shared_links(self, block: Block, label: str, following: str) -> dict[str, Link]:
        """Return the links of two consecutive steps if they can share their work, and otherwise none."""
        step, other = (self._plan.steps(block.key.source)[each] for each in (label, following))
        if step.when != other.when or (both := step.judge_with(other)) is None:
            return {}
        first, second = split_judge(self._restricted(both, step, block), step.name)
        return {label: Link(label, first), following: Link(following, second)}

    def _loaded(self, step: Step, name: str) -> Judge:
        with self._lock:
            if step.identity not in self._judges:
                self._judges[step.identity] = step.load(self.files(name))
        return self._judges[step.identity]

    def _device_judge(self, step: DeviceStep, name: str, block: Block) -> Judge:
        """Return a judge that reads the block's stored outcome. If the step has no pass, it stores one first."""

        def judge(documents: pa.Table) -> Outcome:
            outcomes, request = self.outcomes(name), Request.of(block.key, block.last, texts_of(documents))
            if not (self._plan.has_pass(name) or outcomes.find(request)):
                outcomes.write(request, self._loaded(step, name)(documents))
            return outcomes.require(request)

        return judge

    def run(self, block: Block, labels: Iterable[str], meter: Meter = unmetered) -> Block:
        steps, shared = self._plan.steps(block.key.source), dict[str, Link]()
        for label, following in itertools.pairwise([*labels, ""]):
            if following and label not in shared:
                shared = self._shared_links(block, label, following)
            link = shared.get(label) or self.link(block, label)
            if not steps[label].curates:  # such a step only adds our own columns, and has nothing to count
                for name, values in link.judge(block.table).columns.items():
                    block = block.with_column(name, values)
                continue
            block = run_step(block, link, meter)
            if steps[label].masks:
                block = with_dropped_masked(block, link)
        return block


class _TrialChain(Chain):
    def _device_judge(self, step: DeviceStep, name: str, block: Block) -> Judge:
        """Run the model in this process, on the CPU if the GPUs that the run would use are elsewhere."""
        return self._loaded(step if step.device == "cuda" and count_gpus() else step.on_cpu(), name)
