import pyarrow as pa
import pytest

from beam_tok.config import PackConfig, TokenizerConfig
from beam_tok.storage import Storage
from beam_tok.tokens.encoder import Encoder
from beam_tok.tokens.files import fetch_tokenizer
from beam_tok.tokens.resolve import resolve_tokenizer
from tests.support import make_texts, reference_ids, tokenizer_folder


@pytest.mark.parametrize("name", ["gpt2", "bert"])
def test_each_of_many_short_documents_gets_its_own_ends(name):
    config = TokenizerConfig(path=str(tokenizer_folder(name)))
    files = fetch_tokenizer(config, Storage())
    info, texts = resolve_tokenizer(files, config, PackConfig()), ["", *make_texts(1500, words=(1, 4)), ""]
    tokens = Encoder(info, files.content).encode(pa.array(texts), pa.array(texts))
    start = [] if info.bos_id is None else [info.bos_id]
    assert [ids.tolist() for ids in tokens.split()] == [[*start, *reference_ids(t, name), info.eos_id] for t in texts]
