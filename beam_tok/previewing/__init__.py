"""What a config's steps do to a sample of each source. The output is neither written nor needed."""

import os
from collections import Counter
from typing import Any

import beam_tok
from beam_tok.config import ConfigSource, load_config
from beam_tok.curation.sample import Sample
from beam_tok.errors import ConfigError
from beam_tok.pages.funnel import Stage
from beam_tok.pages.rendering import render_page
from beam_tok.pages.writing import Target
from beam_tok.pipeline.chain import Chain
from beam_tok.plan.drafting import draft_plan
from beam_tok.plan.model import Draft
from beam_tok.previewing.findings import Preview, SourcePreview, coverage, limits_of, source_notes, warnings_for
from beam_tok.previewing.sampling import DOCUMENTS, draw_sample
from beam_tok.previewing.watching import watched
from beam_tok.shards.folder import Folder
from beam_tok.storage import join
from beam_tok.storage.urls import real_places

MOST_DOCUMENTS = 100_000
MOST_EXAMPLES = 100


def preview_run(
    config: ConfigSource = None,
    *,
    to: str | os.PathLike[str] | None = None,
    documents: int = DOCUMENTS,
    examples: int = 2,
    **flags: Any,
) -> Preview:
    """Try the steps on up to `documents` of each source. With `to`, also write the findings there as a page."""
    if type(documents) is not int or not 1 <= documents <= MOST_DOCUMENTS:
        raise ConfigError(f"A preview can't draw {documents!r} documents. Give a number from 1 to {MOST_DOCUMENTS:,}.")
    if type(examples) is not int or not 0 <= examples <= MOST_EXAMPLES:
        raise ConfigError(f"A preview can't show {examples!r} examples. Give a number from 0 to {MOST_EXAMPLES}.")
    target = None if to is None else Target.at(to, "preview")
    draft = draft_plan(load_config(config, **flags), needs_tokenizer=False)
    if target is None:
        return _preview(draft, documents, examples)
    storage = draft.access.storage
    if draft.plan.config.output:
        target.check_outside(Folder(draft.plan.config.output, storage))
    target.check_free(storage, lambda: _input_places(draft))
    preview = _preview(draft, documents, examples)
    page = render_page(__package__, draft.plan.sources, preview=preview, version=beam_tok.__version__)
    target.write(page, storage, lambda: _input_places(draft))
    return preview


def _input_places(draft: Draft) -> set[str]:
    paths = [*draft.also_reads, *(file.path for found in draft.found.values() for file in found.files)]
    return {join(place, "") for place in real_places(paths)}


def _preview(draft: Draft, documents: int, examples: int) -> Preview:
    plan, config = draft.plan, draft.plan.config
    sources, warnings, limits = [], list[str](), list[str]()
    with Chain.of_draft(draft) as chain:
        for name in plan.sources:
            sample = draw_sample(draft, name, documents)
            block = sample.block
            stages = [Stage("sample", len(block), Counter({name: len(block)}))]
            for label, step in plan.steps(name).items():
                if isinstance(step, Sample) or not step.curates:  # a small share of a sample might be no document
                    continue
                chain.decide_on_sample([block], label)
                block, stage = watched(block, chain.link(block, label), examples)
                stages.append(stage)
            notes = list(source_notes(config.source(name), sample, block))
            sources.append(SourcePreview(name, coverage(sample), stages, notes))
            warnings += warnings_for(sources[-1], sample)
            limits += limits_of(plan, sample)
    return Preview(sources, warnings, list(dict.fromkeys(limits)))
