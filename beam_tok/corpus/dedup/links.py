"""Linking a block's documents to those of their leaders that are close to them."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from beam_tok.arrays import Ints
from beam_tok.corpus.dedup.minhash import Bands, close_pairs
from beam_tok.corpus.dedup.sorting import column, first_of_each, starts_of_runs

BATCH_BYTES = 8 << 20  # a receiver that may get more rows than a block has takes them in batches
EXACT = "is_exact"
LEADER = ["leader_block", "leader_row"]
IS_REFERENCE = "is_reference"  # a column of the sketches, if the step has `against`
OWN_SIGNATURE, OWN_ID = "own_signature", "own_id"  # of the linked document itself, in its first link only


def keys_of(sketch: pa.Table) -> Iterator[tuple[Ints, Ints]]:
    """Yield each kind of key, as two numbers. Kind 0 is the hash of the content, and the others are the bands."""
    yield column(sketch, "key"), column(sketch, "rest")
    for name in (name for name in sketch.column_names if name.startswith("band ")):
        yield column(sketch, name), np.zeros(len(sketch), np.uint64)


def links_of(block: int, sketch: pa.Table, earlier: pa.Table, bands: Bands | None) -> pa.Table:
    """Return a link from each document to each of its leaders that is close to it.

    The links are sorted by row. A row's link to an exact copy comes first, and the others in the order of the leaders.
    `earlier` names the leaders that lie in earlier blocks, for the first row of this block that has each key.
    """
    own, rows = len(sketch), column(sketch, "row")
    leader_blocks = np.concatenate([np.full(own, block, np.int64), column(earlier, "leader_block")])
    leader_rows = np.concatenate([rows, column(earlier, "leader_row")])
    signatures = (
        pa.concat_arrays([table["signature"].combine_chunks() for table in (sketch, earlier)]) if bands else None
    )
    found = []
    for kind, (members, leaders) in enumerate(_candidates(sketch, earlier)):
        is_close = np.ones(len(members), bool)
        if kind and bands and len(members):
            is_close = close_pairs(signatures, members, leaders, bands)
        found.append((members[is_close], leaders[is_close], np.full(int(is_close.sum()), kind == 0)))
    members, leaders, is_exact = map(np.concatenate, zip(*found, strict=True))
    order = np.lexsort((~is_exact, leader_rows[leaders], leader_blocks[leaders], members))
    order = order[starts_of_runs(members[order], leader_blocks[leaders[order]], leader_rows[leaders[order]])]
    order = order[np.argsort(2 * members[order].astype(np.int64) + ~is_exact[order], kind="stable")]
    members, leaders = members[order], leaders[order]
    links = {"row": rows[members], "leader_block": leader_blocks[leaders], "leader_row": leader_rows[leaders]}
    if "id" in sketch.column_names:
        links["id"] = pa.chunked_array([*sketch["id"].chunks, *earlier["id"].chunks], sketch["id"].type).take(leaders)
    if bands:
        firsts = pa.array(members, mask=~starts_of_runs(members))
        links[OWN_SIGNATURE] = sketch["signature"].take(firsts)
        links[OWN_ID] = sketch["id"].take(firsts) if "id" in sketch.column_names else pa.nulls(len(members))
    return pa.table({**links, EXACT: is_exact[order]})


def _candidates(sketch: pa.Table, earlier: pa.Table) -> Iterator[tuple[Ints, Ints]]:
    """Yield, for each kind of key, the documents that don't lead it, and their leaders.

    A leader is given by its row in the sketch or, counting on from there, in `earlier`. A document of `against` has no
    leader, so it always stays for others to be compared with.
    """
    own = np.arange(len(sketch))
    may_follow = ~column(sketch, IS_REFERENCE) if IS_REFERENCE in sketch.column_names else True
    firsts, kinds = np.searchsorted(column(sketch, "row"), column(earlier, "row")), column(earlier, "kinds")
    for kind, key in enumerate(keys_of(sketch)):
        leader_for, about = own.copy(), np.flatnonzero(kinds >> np.uint64(kind) & np.uint64(1))
        leader_for[firsts[about]] = len(own) + about
        leaders = leader_for[first_of_each(*key)]
        follows = (leaders != own) & may_follow
        yield own[follows].astype(np.int32), leaders[follows].astype(np.int32)
