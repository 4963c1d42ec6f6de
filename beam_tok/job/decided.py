"""The decision that a run's passes have stored."""

from concurrent.futures import ThreadPoolExecutor

from beam_tok.config import Config
from beam_tok.corpus.decision import Decision
from beam_tok.plan.workspace import Workspace
from beam_tok.shards.checksums import unsealed_json
from beam_tok.shards.ownership import REQUESTS_AT_ONCE


def stored_decision(workspace: Workspace) -> Decision | None:
    return unsealed_json(Decision, workspace.folder.read_if_present(workspace.decision_path))


def is_decided(config: Config, workspace: Workspace) -> bool:
    """Whether the decision, and each block's verdict, is stored and sound."""
    decision = stored_decision(workspace)
    if decision is None or config.dedup == "none":
        return decision is not None
    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
        verdicts = pool.map(workspace.read_checked, workspace.folder.sizes(workspace.path("copies")))
        return sum(verdict is not None for verdict in verdicts) == decision.blocks
