"""Encoders' tokenizers and their truncation, with transformers as the oracle."""

import json
import random
import subprocess
import sys

import numpy as np
import pytest
import tokenizers
from helpers.tiny_encoder import FILLERS, WORDS, write_encoder
from helpers.tiny_lm import write_json
from transformers import AutoTokenizer

import haltwise as hw
from haltwise.models.encoder import truncation
from haltwise.models.encoder.checkpoint import read_encoder, save_encoder
from haltwise.models.encoder.tokenizer import EncoderTokenizer

TEXTS = ["The Cat", "a cát [unused0] dog", "the old red cat is a very big dog " * 9, ("my cat", "A big saw")]
SETTINGS = {
    "none": {},
    "cased": {"do_lower_case": False},
    "accents": {"strip_accents": False},
    "special token": {"additional_special_tokens": ["[unused0]"]},
    "left": {"truncation_side": "left", "model_max_length": 9},
    "no token types": {"model_input_names": ["input_ids", "attention_mask"]},
    "named class": {"tokenizer_class": "DistilBertTokenizer"},
}


def write_bert(folder, settings, *, with_json=True):
    words = [*WORDS, "[unused0]"]
    write_encoder(folder, vocab_size=len(words))
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.txt").write_text("\n".join(words), encoding="utf-8")
    if with_json:
        backend = tokenizers.implementations.BertWordPieceTokenizer(
            str(folder / "vocab.txt"), lowercase=False
        )
        backend.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", settings)
    return folder


def their_tokens(folder, texts, longest):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    rows = []
    for text in texts:
        parts = [text] if isinstance(text, str) else text
        row = tokenizer(*parts, truncation=True, max_length=longest)
        rows.append([row["input_ids"], row.get("token_type_ids", [0] * len(row["input_ids"]))])
    return rows


def our_tokens(tokenizer, texts):
    return [row.T.tolist() for row in tokenizer.encode(texts)[0]]


@pytest.mark.parametrize("with_json", [True, False])
@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_settings_apply_as_in_transformers_and_are_saved_in_tokenizer_json(tmp_path, settings, with_json):
    checkpoint = read_encoder(write_bert(tmp_path / "source", settings, with_json=with_json))
    wanted = their_tokens(checkpoint.folder, TEXTS, checkpoint.tokenizer.longest)
    assert our_tokens(checkpoint.tokenizer, TEXTS) == wanted
    saved = tmp_path / "saved"
    save_encoder(checkpoint, saved)
    assert their_tokens(saved, TEXTS, checkpoint.tokenizer.longest) == wanted
    alone = tokenizers.Tokenizer.from_file(str(saved / "tokenizer.json")).encode_batch(TEXTS)
    assert [[each.ids, each.type_ids] for each in alone] == wanted
    write_json(saved / "tokenizer_config.json", {"do_lower_case": False, "truncation_side": "right"})
    assert our_tokens(read_encoder(saved).tokenizer, TEXTS) == wanted


@pytest.mark.parametrize("family", ["albert", "roberta"])
def test_a_file_that_names_no_class_and_is_not_the_familys_kind_is_taken_as_it_is(tmp_path, family):
    write_encoder(tmp_path, family)
    bare = read_encoder(tmp_path)
    write_json(tmp_path / "tokenizer_config.json", {"model_max_length": 512})
    with_settings = read_encoder(tmp_path)
    assert our_tokens(with_settings.tokenizer, TEXTS) == our_tokens(bare.tokenizer, TEXTS)
    assert with_settings.fingerprints == bare.fingerprints


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"tokenizer_class": "BertJapaneseTokenizer", "word_tokenizer_type": "basic"},
            "Japanese.* is a slow",
        ),
        ({"split_special_tokens": True}, "split_special_tokens"),
        ({"truncation_side": "middle"}, "transformers cannot open"),
    ],
)
def test_a_tokenizer_that_cannot_be_kept_is_refused(tmp_path, settings, message):
    with pytest.raises(hw.InputError, match=message):
        read_encoder(write_bert(tmp_path, settings, with_json=False))


def test_a_folder_without_a_vocabulary_is_refused(tmp_path):
    (write_bert(tmp_path, {}, with_json=False) / "vocab.txt").unlink()
    with pytest.raises(hw.InputError, match=r"tokenizer\.json: no such file"):
        read_encoder(tmp_path)


def test_a_token_beyond_the_embeddings_is_refused_only_where_it_occurs(tmp_path):
    tokenizer = read_encoder(write_bert(tmp_path, {"pad_token": "<pad>"})).tokenizer
    assert our_tokens(tokenizer, TEXTS) == their_tokens(tmp_path, TEXTS, 64)
    with pytest.raises(hw.InputError, match=r"'<pad>'.*no embedding"):
        tokenizer.encode(["a <pad>"])
    assert tokenizers.Tokenizer.from_str(tokenizer.with_padding()).token_to_id("<pad>") is None


@pytest.mark.parametrize("longest", [12, 13])
@pytest.mark.parametrize("side", ["left", "right"])
def test_texts_and_pairs_of_any_lengths_are_truncated_as_in_transformers(
    tmp_path, side, longest, monkeypatch
):
    monkeypatch.setattr(truncation, "PIECE", 100)
    monkeypatch.setattr(truncation, "MARGIN", 4)
    generator = random.Random(0)
    lengths = (1, 4, 5, 6, 9, 10, 11, 30, 60, 61, 200)
    texts = [" ".join(generator.choices(FILLERS, k=length)) for length in lengths]
    sparse = [" " * 5000 + texts[-1] + " " * 5000, "x" * 5000 + " cat " + "y" * 5000]
    rows = [*texts, *sparse, *((first, second) for first in texts for second in [*texts, sparse[0]])]
    tokenizer = EncoderTokenizer(write_bert(tmp_path, {"truncation_side": side}), longest)
    assert our_tokens(tokenizer, rows) == their_tokens(tmp_path, rows, longest)
    assert tokenizer.encode(rows)[1] == sum(
        len(ids) > longest for ids, _ in their_tokens(tmp_path, rows, 999)
    )


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory in Linux's unit")
def test_huge_texts_and_pairs_need_little_memory_and_a_saved_tokenizer_needs_no_transformers(tmp_path):
    save_encoder(read_encoder(write_bert(tmp_path / "source", {})), tmp_path / "saved")
    script = """
import json, pathlib, resource, sys
from haltwise.models.encoder.tokenizer import EncoderTokenizer
tokenizer = EncoderTokenizer(pathlib.Path("saved"), 64)
texts = ["cat " * 10**7, ("the " * 10**5, "cat " * 10**5), *[("the " * 2000, "cat " * 2000)] * 50]
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
tokenizer.encode(texts)
grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
print(json.dumps([grown / 1024, "transformers" in sys.modules]))
"""
    megabytes, imported = json.loads(subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path))
    assert megabytes < 50
    assert not imported


@pytest.mark.parametrize("name", ["none", "no token types", "left"])
def test_an_export_gives_pairs_the_token_types_of_its_model(tmp_path, name):
    source = write_bert(tmp_path / "source", SETTINGS[name])
    pairs = [("my cat", "a big saw"), ("the old red dog is here", "not a very big pear")]
    hw.export(source, out=tmp_path / "export", policy=hw.Policy.fixed(4))
    exported, original = (hw.load(folder).predict(pairs) for folder in (tmp_path / "export", source))
    np.testing.assert_allclose(exported.confidence, original.confidence, atol=1e-4)
