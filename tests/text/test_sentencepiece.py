import random

import pytest
import sentencepiece

from mlx_engine import ModelLoadError, Tokenizer
from tests.tiny import edit_json

_LIKE_LLAMA = {
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "allow_whitespace_only_pieces": True,
}


def texts(count, seed):
    rng = random.Random(seed)
    return ["".join(rng.choices("aaabbcde   é1ﬁ", k=rng.randint(1, 30))) for _ in range(count)]


def train(folder, **settings):
    with (folder / "tokenizer.model").open("wb") as file:
        settings = {"model_type": "bpe", "vocab_size": 340, "byte_fallback": True, "minloglevel": 3, **settings}
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(texts(400, 0)), model_writer=file, **settings)
    return sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))


@pytest.mark.parametrize(
    "settings", [_LIKE_LLAMA, {**_LIKE_LLAMA, "add_dummy_prefix": False}, {}], ids=["llama", "gemma", "nfkc"]
)
def test_a_folder_with_only_a_tokenizer_model_gives_sentencepieces_ids(tmp_path, settings):
    reference = train(tmp_path, **settings)
    tokenizer = Tokenizer.load(tmp_path)
    for text in [*texts(300, 1), "🙂 <s>"]:
        assert tokenizer.encode(text) == reference.encode(text)
        assert tokenizer.decode(tokenizer.encode(text)) == reference.decode(reference.encode(text))
    assert (tokenizer.bos_id, tokenizer.eos_ids) == (1, {2})


def test_its_turn_markers_and_added_tokens_come_from_the_config(tmp_path):
    train(tmp_path, user_defined_symbols=["<end_of_turn>"], **_LIKE_LLAMA)
    added = {"340": {"content": "<pad>", "special": True}}
    edit_json(
        tmp_path / "tokenizer_config.json", additional_special_tokens=["<end_of_turn>"], added_tokens_decoder=added
    )
    tokenizer = Tokenizer.load(tmp_path)
    assert tokenizer.encode_raw("<end_of_turn><pad>") == [1, 3, 340]
    assert 3 not in tokenizer.encode("<end_of_turn>")


def test_a_unigram_model_is_refused(tmp_path):
    train(tmp_path, model_type="unigram", vocab_size=280)
    with pytest.raises(ModelLoadError, match="not a SentencePiece BPE"):
        Tokenizer.load(tmp_path)
