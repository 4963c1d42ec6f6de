"""Running a `transformers` classifier on many texts: tokenizing their starts, batching, and the forward pass."""

import queue
import re
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from beam_tok.arrays import Ints
from beam_tok.block import Tokens

IS_CUT = "is_cut"  # the column of the inputs that marks the texts of which the model reads only a part
_CHARS_IN_TOKEN = 6  # more than in ordinary text, so that the first try is usually enough
_SPARE_TOKENS = 16  # between the last token that the model reads and the cut, which can change the tokens next to it
_LONGEST_WORD = 100_000  # characters
_MOST_CHARS = 10_000_000  # of one text
_CHARS_AT_ONCE = 1_000_000
_WORD_END = re.compile(r"(?<=\S)[ \n]")


class HeadTokenizer:
    """Gives the ids of `tokenizer(text, truncation=True, max_length=max_tokens)`, from just the start of each text.

    A text is cut at the end of a word. If that start gives too few tokens, as when it is mostly spaces, a longer one is
    tried. The result has a column of lists for each of the model's inputs, without the attention mask.
    """

    def __init__(self, tokenizer: Any, max_tokens: int) -> None:
        self._tokenizer, self._max_tokens = tokenizer, max_tokens
        self._reads_end = tokenizer.truncation_side == "left"
        # This call also stores the length in the tokenizer, which threads must not do at the same time.
        probe = self._encode(["a"], return_special_tokens_mask=True)
        is_added = probe.pop("special_tokens_mask")[0]
        self._names = list(probe)
        # Truncating keeps the special tokens at the end that it cuts.
        self._kept = [*(is_added if self._reads_end else is_added[::-1]), 0].index(0)

    def _encode(self, texts: list[str], **options: bool) -> Any:
        length = self._max_tokens + _SPARE_TOKENS
        return self._tokenizer(texts, truncation=True, max_length=length, return_attention_mask=False, **options)

    def __call__(self, texts: pa.Array) -> pa.Table:
        tables, waiting = [], np.arange(len(texts))
        chars = _MOST_CHARS if self._reads_end else _CHARS_IN_TOKEN * (self._max_tokens + _SPARE_TOKENS)
        while len(waiting):
            sizes = np.minimum(pc.binary_length(texts).to_numpy()[waiting], chars)
            groups = np.split(waiting, np.flatnonzero(np.diff(np.cumsum(sizes) // _CHARS_AT_ONCE)) + 1)
            tried = [self._try(texts.take(rows), rows, min(chars, _MOST_CHARS)) for rows in groups]
            tables += tried
            waiting, chars = (
                np.setdiff1d(waiting, np.concatenate([each["row"].to_numpy() for each in tried])),
                3 * chars,
            )
        return pa.concat_tables(tables).sort_by("row").drop_columns(["row"]).combine_chunks()

    def _try(self, texts: pa.Array, rows: Ints, chars: int) -> pa.Table:
        """Tokenize about so many characters of each text, and return the inputs of those for which that is enough."""
        bounds = (-chars, None) if self._reads_end else (0, chars + _LONGEST_WORD)
        starts = pc.utf8_slice_codeunits(texts, *bounds).to_pylist()
        heads = [start[: end.start()] if (end := _WORD_END.search(start, chars)) else start for start in starts]
        encoded = self._encode(heads)
        lengths = np.array(list(map(len, encoded["input_ids"])))
        is_whole = np.array(list(map(len, heads))) == pc.utf8_length(texts).to_numpy()
        is_enough = is_whole | (lengths == self._max_tokens + _SPARE_TOKENS) | (chars == _MOST_CHARS)
        columns = {
            name: pa.array(map(self._truncated, encoded[name]), pa.large_list(pa.int32())) for name in self._names
        }
        return pa.table({"row": rows, IS_CUT: (lengths > self._max_tokens) | ~is_whole, **columns}).filter(is_enough)

    def _truncated(self, ids: list[int]) -> list[int]:
        if (extra := len(ids) - self._max_tokens) <= 0:
            return ids
        start = self._kept if self._reads_end else self._max_tokens - self._kept
        return ids[:start] + ids[start + extra :]


BATCH_TOKENS = {"cpu": 1024, "cuda": 32_768}  # a core is fastest while a batch's activations fit into its caches
_BATCHES_ON_A_GPU = 2  # so that it has one to work on while the other's results are fetched
_WIDTH_STEP = 32  # a GPU plans its kernels anew for each shape, so padded batches have few widths


class Batches:
    """Groups a block's inputs by length. The batches depend on nothing else, so no score depends on the workers.

    On a CPU nothing is padded, since small batches are as fast as large ones there. A GPU needs large ones, so they
    are padded if the model is made for that.
    """

    def __init__(self, config: Any, tokenizer: Any, device: str, max_tokens: int, batch_tokens: int | None) -> None:
        self._max_tokens, self._pad_id = max_tokens, config.get_text_config().pad_token_id
        self._has_mask = "attention_mask" in tokenizer.model_input_names
        # BART and T5 refuse a batch whose texts spell their end token unequally often.
        is_alone = getattr(config, "is_encoder_decoder", False)
        self._tokens = 1 if is_alone else batch_tokens or BATCH_TOKENS[device]
        can_pad = self._has_mask and self._pad_id >= 0 and tokenizer.padding_side == "right" and not is_alone
        self._pads = can_pad and device == "cuda"

    def cut(self, lengths: Ints) -> Iterator[tuple[Ints, int]]:
        """Yield each batch's rows and width, the widest first. A text without tokens is in none."""
        order = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
        while len(order):
            width = int(lengths[order[0]])
            width = min(width + -width % _WIDTH_STEP, self._max_tokens) if self._pads else width
            rows = order[: max(self._tokens // width, 1)]
            rows = rows if self._pads else rows[lengths[rows] == width]
            yield rows, width
            order = order[len(rows) :]

    def arrays(self, inputs: Mapping[str, Tokens], rows: Ints, width: int) -> dict[str, NDArray[np.int64]]:
        """Return the model's arguments for one batch."""
        taken = {name: tokens.take(rows) for name, tokens in inputs.items()}
        mask = np.arange(width) < taken["input_ids"].lengths[:, None]
        arrays = {name: np.full(mask.shape, self._pad_id if name == "input_ids" else 0, np.int64) for name in inputs}
        for name, tokens in taken.items():
            arrays[name][mask] = tokens.ids
        return arrays | ({"attention_mask": mask.astype(np.int64)} if self._has_mask else {})


class Forward:
    """Runs batches on the copies of a model, several at a time on each.

    Each batch gets one thread, because PyTorch's sums may depend on how many threads share them.
    """

    def __init__(self, copies: Mapping[str, Any], cores: int) -> None:
        import torch

        self._copies = copies
        self._names = {device: device if device == "cpu" else torch.cuda.get_device_name(device) for device in copies}
        self._free: queue.SimpleQueue[str] = queue.SimpleQueue()
        for device in [*copies] * (cores if "cpu" in copies else _BATCHES_ON_A_GPU):
            self._free.put(device)
        self._threads = ThreadPoolExecutor(self._free.qsize(), "score", torch.set_num_threads, (1,))

    def __call__(self, batches: Batches, inputs: pa.Table) -> Iterator[tuple[Ints, NDArray[np.float32], str]]:
        """Yield each batch's rows, its logits, and the name of the device that gave them."""
        import torch

        names = [name for name in inputs.column_names if name != IS_CUT]
        tokens = {name: Tokens.from_arrow(inputs[name].combine_chunks()) for name in names}

        def run(batch: tuple[Ints, int]) -> tuple[Ints, NDArray[np.float32], str]:
            arrays, device = batches.arrays(tokens, *batch), self._free.get()
            try:
                with torch.inference_mode():
                    given = {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}
                    logits = self._copies[device](**given, return_dict=True).logits
                    return batch[0], logits.float().cpu().numpy(), self._names[device]
            finally:
                self._free.put(device)

        return self._threads.map(run, batches.cut(tokens["input_ids"].lengths))
