"""The `score` step, which runs a Hugging Face sequence classifier or regressor through `transformers`."""

import contextlib
import json
import logging
import re
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pydantic import model_validator

from beam_tok.arrays import Mask
from beam_tok.config.declarations import IS_PATH, Affects
from beam_tok.config.values import AnyCase, Length, Text
from beam_tok.curation.device_step import DeviceStep, Model, Preparer, count_gpus
from beam_tok.curation.kernels.classifier import BATCH_TOKENS, IS_CUT, Batches, Forward, HeadTokenizer
from beam_tok.curation.step import Launch, Outcome, Packed
from beam_tok.errors import BeamTokError, ConfigError, RunError, import_extra, listed, suggest
from beam_tok.output.folder import digest_of
from beam_tok.storage.streaming import StreamedFile

logger = logging.getLogger(__name__)

# Only these files of a model reach `transformers`, so nothing else in its folder can be run or followed.
_SETTINGS = ("config.json", "tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "tekken.json")
_VOCABULARIES = ("*vocab*.json", "*vocab*.txt", "merges.txt", "bpe.codes", "*.model", "*.tiktoken")
_SAFE_WEIGHTS, _PICKLED_WEIGHTS, _INDEX = "model.safetensors", "pytorch_model.bin", ".index.json"
_WEIGHT_ENDINGS = (".safetensors", ".bin")
_IF_TRUSTED = "If you trust the model's authors, set score.trust_remote_code: true."
_NO_LIMIT = 10**9  # a tokenizer that states no length has 10**30


class Score(DeviceStep):
    """Scores documents with a Hugging Face classifier or regressor, on a CPU or on GPUs.

    A model with one output, or with `problem_type: regression`, gives that output as it is. Otherwise the score is the
    label's probability: by a sigmoid for `multi_label_classification`, and else by softmax.
    """

    name = "score"
    activity = "Scoring"
    libraries = ("torch", "transformers", "tokenizers")
    extra = "score"

    model: Annotated[Text, IS_PATH]
    """A Hub name, or a folder that `save_pretrained` wrote.

    The folder must hold the tokenizer too, and may be in an object store.
    """
    revision: Annotated[Text | None, Affects.NOTHING] = None  # runs are compared by the files that it leads to
    """The branch, tag or commit on the Hub.

    For a folder, it is the digest that a manifest gives for it.
    """
    column: Text = "score"
    """The new column for the score."""
    label: Text | None = None
    """The label to score, by name or number, if the model has several."""
    label_into: Text | None = None
    """A new column for the name of the label with the highest score.

    Without `label`, that label's score is the one that is stored.
    """
    max_tokens: Length | None = None
    """How many leading tokens the model reads. Unset, it is the model's limit.

    Special tokens count. No more than 10 million characters of a text are tokenized.
    """
    precision: Annotated[Literal["auto", "float32", "bfloat16", "float16"], AnyCase] = "auto"
    """`float32`, `bfloat16` or `float16`. `auto` is `float32` on a CPU and `bfloat16` on a GPU."""
    batch_tokens: Length | None = None
    """The most tokens in a batch. Unset, it is 1,024 on a CPU and 32,768 on a GPU.

    Lower it if a GPU runs out of memory.
    """
    trust_remote_code: bool = False
    """Allows the model's own code, pickled weights and quantized models.

    `transformers` then also fetches any code that the model names in another repository, at its latest revision.
    """

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.label_into == self.column:
            raise ValueError(f'column and label_into are both "{self.column}"; give each a name of its own')
        return self

    @property
    def adds(self) -> dict[str, str]:
        return {self.column: "float"} | ({self.label_into: "string"} if self.label_into else {})

    def settled(self, launch: Launch) -> dict[str, Any]:
        """Check the model without loading its weights, and fix its revision, its device and what follows from them."""
        for library in ("torch", "transformers"):
            import_extra(library, feature="The step score", extra=self.extra)
        files, commit = launch.folder(self.model, self.revision, self._small_files)
        with self._opened({name: file.read() for name, file in files.items()}) as folder:
            config, tokenizer = self._config(folder), self._tokenizer(folder)
            self._output_of(config)
            max_tokens = self._max_tokens(config, tokenizer)
        device = super().settled(launch)["device"]
        usual_precision = "bfloat16" if device == "cuda" else "float32"
        precision = usual_precision if self.precision == "auto" else self.precision
        revision = commit or self._folder_revision(launch)
        logger.info(f"score uses {self.model} at revision {revision}, on {device} in {precision}.")
        return {"revision": revision, "device": device, "precision": precision, "max_tokens": max_tokens}

    def on_cpu(self) -> Self:
        return self if self.device == "cpu" else super().on_cpu().model_copy(update={"precision": "float32"})

    def inputs_size(self, documents: int, text_size: int) -> int:
        return min(text_size, 4 * documents * (self.max_tokens or 0))

    def pack_files(self, launch: Launch) -> Packed:
        return self._files(launch)

    def load_preparer(self, files: Mapping[str, str]) -> Preparer:
        assert self.max_tokens
        with self._opened(_without_weights(files)) as folder:
            return HeadTokenizer(self._tokenizer(folder), self.max_tokens)

    def load_model(self, files: Mapping[str, str], cores: int) -> Model:
        assert self.max_tokens
        devices = [f"cuda:{number}" for number in range(count_gpus())] if self.device == "cuda" else ["cpu"]
        if not devices:
            raise ConfigError(
                "score is set to run on a GPU, but PyTorch finds none on this machine. Check its driver and "
                "CUDA_VISIBLE_DEVICES, and that torch is a build for CUDA; or set score.device: cpu."
            )
        weights = {name: files[name] for name in files if name.endswith(_WEIGHT_ENDINGS)}
        with self._opened(_without_weights(files), weights) as folder, _explaining_lack_of_memory():
            copies = {device: self._classifier(folder).to(device) for device in devices}
            config = copies[devices[0]].config
            batches = Batches(config, self._tokenizer(folder), self.device, self.max_tokens, self.batch_tokens)
            forward = Forward(copies, cores)
        output = self._output_of(config)

        def results(inputs: pa.Table) -> list[Any]:
            try:
                with _explaining_lack_of_memory():
                    return list(forward(batches, inputs))
            except (ValueError, TypeError, IndexError, RuntimeError) as error:
                raise RunError(
                    f"The model {self.model} fails on a batch: {_first_line(error)}. Check that its tokenizer belongs "
                    f"to it, and that it can read {self.max_tokens:,} tokens in {self.precision} on this device."
                ) from None

        def run(inputs: pa.Table) -> Outcome:
            logits, is_scored = np.zeros((len(inputs), config.num_labels)), np.zeros(len(inputs), bool)
            counts = Counter(documents_over_max_tokens=pc.sum(inputs[IS_CUT]).as_py())
            for rows, values, device_name in results(inputs):
                logits[rows], is_scored[rows] = values, True
                counts[f"documents_on_{device_name}"] += len(rows)
            counts["documents_without_tokens"] = int((~is_scored).sum())
            return Outcome(columns=self._columns(logits, is_scored, config, output), counts=counts)

        return run

    def _columns(
        self, logits: NDArray[np.float64], is_scored: Mask, config: Any, output: int | None
    ) -> dict[str, pa.Array]:
        if not np.isfinite(logits).all():
            raise RunError(
                f"The model {self.model} gives NaN or infinity in {self.precision}. "
                "Check its weights, or set score.precision: float32."
            )
        values, best = _as_scores(logits, config.problem_type), logits.argmax(axis=1)
        scores = values[np.arange(len(values)), best if output is None else output]
        columns = {self.column: pa.array(scores, mask=~is_scored)}
        if self.label_into:
            labels = pa.array(_labels(config), pa.large_string())
            columns[self.label_into] = labels.take(pa.array(best, mask=~is_scored))
        return columns

    # Finding the model's files.

    @property
    def _small_files(self) -> tuple[str, ...]:
        return (*_SETTINGS, *_VOCABULARIES, *(["*.py"] if self.trust_remote_code else []))

    def _files(self, launch: Launch) -> dict[str, StreamedFile]:
        def named(*patterns: str) -> dict[str, StreamedFile]:
            return launch.folder(self.model, self.revision, patterns).files

        for whole in (_SAFE_WEIGHTS, *([_PICKLED_WEIGHTS] if self.trust_remote_code else [])):
            found = named(whole, whole + _INDEX)
            if whole in found:
                return named(*self._small_files, whole)
            if found:
                shards = self._shards(found[whole + _INDEX].read(), whole)
                files = named(*self._small_files, whole + _INDEX, *shards)
                if missing := sorted(shards - files.keys()):
                    raise ConfigError(f"The model {self.model} lacks {listed(missing, 3)}. Download or save it again.")
                return files
        pickles = f" {_PICKLED_WEIGHTS} is a pickle, which can run code when it is loaded. {_IF_TRUSTED}"
        raise ConfigError(
            f"The model {self.model} has no {_SAFE_WEIGHTS}. Give a folder that save_pretrained of transformers has "
            f"written, or a revision that has that file.{'' if self.trust_remote_code else pickles}"
        )

    def _shards(self, index: bytes, whole: str) -> set[str]:
        """Return the files that an index of weights names. They must lie beside it, and have the format of `whole`."""
        with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
            names = set(json.loads(index)["weight_map"].values())
            if names and all(re.fullmatch(rf"[\w.-]+\{Path(whole).suffix}", name) for name in names):
                return names
        raise ConfigError(
            f"{whole}{_INDEX} of the model {self.model} must list {Path(whole).suffix} files in the same folder. "
            "Download or save the model again."
        )

    def _folder_revision(self, launch: Launch) -> str:
        """Return a digest of the model's files, which stands for a folder as a commit does for a repository."""
        digests = sorted((name, file.digest) for name, file in self._files(launch).items())
        revision = digest_of(json.dumps(digests).encode())[:40]
        if self.revision not in (None, revision):
            raise ConfigError(
                f'score.revision is "{self.revision}", but the files in the folder {self.model} have the digest '
                f"{revision}. Restore them, or leave out revision."
            )
        return revision

    # Loading it.

    @contextlib.contextmanager
    def _opened(self, contents: Mapping[str, bytes], links: Mapping[str, str] | None = None) -> Iterator[Path]:
        """Yield a folder with these files for `transformers`, which is silenced. Its errors become ours."""
        from transformers.utils import logging as its_logging

        if "config.json" not in contents:
            raise ConfigError(
                f"The model {self.model} has no config.json. "
                "Give a folder that save_pretrained of transformers has written, or a model's name on the Hub."
            )
        with tempfile.TemporaryDirectory(prefix="beam-tok-", ignore_cleanup_errors=True) as temporary:
            folder = Path(temporary, "model")
            folder.mkdir()
            for name, content in contents.items():
                (folder / name).write_bytes(content)
            for name, target in (links or {}).items():
                (folder / name).symlink_to(target)
            verbosity, had_bars = its_logging.get_verbosity(), its_logging.is_progress_bar_enabled()
            its_logging.set_verbosity_error()
            its_logging.disable_progress_bar()
            try:
                yield folder
            except BeamTokError:
                raise
            except Exception as error:  # it raises errors of many classes, and so do the libraries below it
                raise self._load_error(error, folder) from None
            finally:
                its_logging.set_verbosity(verbosity)
                if had_bars:
                    its_logging.enable_progress_bar()

    def _load_error(self, error: Exception, folder: Path) -> ConfigError:
        if "trust_remote_code" in str(error) and not self.trust_remote_code:
            return ConfigError(f"The model {self.model} needs code from its own repository. {_IF_TRUSTED}")
        cause = _first_line(error).replace(str(folder), self.model)
        return ConfigError(
            f"transformers can't load the model {self.model}: {cause}. "
            "Check that it is a sequence classifier, and that its files are whole and no Git LFS pointers."
        )

    def _config(self, folder: Path) -> Any:
        from transformers import AutoConfig

        config = AutoConfig.from_pretrained(folder, trust_remote_code=self.trust_remote_code)
        if not self.trust_remote_code:
            # These settings can name kernels on the Hub, which transformers would download and run.
            config._attn_implementation = config._experts_implementation = None
            if getattr(config, "quantization_config", None):
                raise ConfigError(f"The model {self.model} is quantized, and may fetch code to run. {_IF_TRUSTED}")
            if config.architectures and not any("SequenceClassification" in each for each in config.architectures):
                raise ConfigError(
                    f"The model {self.model} is a {config.architectures[0]}, which gives no score for a text. "
                    "Give a model that was trained for sequence classification or regression."
                )
        return config

    def _tokenizer(self, folder: Path) -> Any:
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=self.trust_remote_code)
        # Without a vocabulary's file, transformers makes a tokenizer that knows only the special tokens.
        if len(tokenizer) <= len(set(tokenizer.all_special_ids)) + 1:
            raise ConfigError(
                f"The model {self.model} has no tokenizer. Save it to the same folder, with tokenizer.save_pretrained."
            )
        return tokenizer

    def _classifier(self, folder: Path) -> Any:
        import torch
        from transformers import AutoModelForSequenceClassification

        classifier, loading = AutoModelForSequenceClassification.from_pretrained(
            folder,
            config=self._config(folder),
            dtype=getattr(torch, self.precision),
            trust_remote_code=self.trust_remote_code,
            output_loading_info=True,
        )
        if missing := sorted(loading["missing_keys"]):
            raise ConfigError(
                f"The model {self.model} has no weights for {listed(missing, 3)}, so its scores would be random. "
                "Give a model that was trained for sequence classification or regression."
            )
        for config in (classifier.config, classifier.config.get_text_config()):
            config.use_cache = False
            # A decoder reads its last token that is no padding, and refuses batches unless it knows that id.
            if getattr(config, "pad_token_id", None) is None:
                config.pad_token_id = -1
        return classifier.eval()

    def _output_of(self, config: Any) -> int | None:
        """Return the number of the output that is the score, or None if that is each document's highest."""
        labels = _labels(config)
        if self.label is None:
            if len(labels) > 1 and not self.label_into:
                raise ConfigError(
                    f"The model {self.model} has {len(labels):,} outputs: {listed(labels)}. Set score.label to one "
                    "of those; or set score.label_into to a column for each document's likeliest."
                )
            return None
        if self.label in labels:
            return labels.index(self.label)
        if self.label in map(str, range(len(labels))):
            return int(self.label)
        raise ConfigError(
            f'The model {self.model} has no label "{self.label}" (found: {listed(labels)}). '
            f"Set score.label to one of those.{suggest(self.label, labels)}"
        )

    def _max_tokens(self, config: Any, tokenizer: Any) -> int:
        positions = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
        positions = positions if positions > 0 else _NO_LIMIT
        if positions < _NO_LIMIT and (self.max_tokens or tokenizer.model_max_length) > positions - 2:
            positions -= self._unused_positions(config)
        chosen = self.max_tokens or min(int(tokenizer.model_max_length), positions)
        least = tokenizer.num_special_tokens_to_add() + 1
        if not least <= chosen <= positions or chosen >= _NO_LIMIT:
            stated = f"reads {least} to {positions:,} tokens" if positions < _NO_LIMIT else "states no length"
            raise ConfigError(f"The model {self.model} {stated}. Set score.max_tokens to a length that it can read.")
        return chosen

    def _unused_positions(self, config: Any) -> int:
        """Return how many of a model's positions no token can have. RoBERTa's start after the id of its padding."""
        import torch
        from transformers import AutoModelForSequenceClassification

        with torch.device("meta"):  # a model there has no weights
            empty = AutoModelForSequenceClassification.from_config(config, trust_remote_code=self.trust_remote_code)
        tables = (module for name, module in empty.named_modules() if name.endswith("position_embeddings"))
        reserved = getattr(next(tables, None), "padding_idx", None)
        return 0 if reserved is None else int(reserved) + 1


def _without_weights(files: Mapping[str, str]) -> dict[str, bytes]:
    return {name: Path(files[name]).read_bytes() for name in files if not name.endswith(_WEIGHT_ENDINGS)}


def _first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300].rstrip(". ")


def _labels(config: Any) -> list[str]:
    return [str(label) for _, label in sorted(config.id2label.items())]


def _as_scores(logits: NDArray[np.float64], problem_type: str | None) -> NDArray[np.float64]:
    """Return a classifier's probabilities, or a regressor's outputs as they are."""
    if problem_type == "multi_label_classification":
        return np.exp(-np.logaddexp(0, -logits))
    if problem_type == "regression" or logits.shape[1] == 1:
        return logits
    return np.asarray(np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)))


@contextlib.contextmanager
def _explaining_lack_of_memory() -> Iterator[None]:
    import torch

    try:
        yield
    except torch.OutOfMemoryError:
        raise RunError(
            "score has run out of memory on a GPU. Stop other programs that use it, and run the same command again. "
            f"Or lower score.batch_tokens (default: {BATCH_TOKENS['cuda']}) or max_tokens, and add --overwrite."
        ) from None
