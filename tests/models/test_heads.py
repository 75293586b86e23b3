"""Telling which head an encoder's checkpoint came with."""

import json

import pytest
import torch
import transformers
from helpers.tiny_encoder import write_encoder
from helpers.tiny_lm import altered

from haltwise.models.encoder.checkpoint import exits_of, read_encoder, save_encoder, unsupported_head

FAMILIES = ["albert", "bert", "roberta", "distilbert"]
CLASSIFIER = "AutoModelForSequenceClassification"
HEADS = [
    ("AutoModel", {}, None),
    ("AutoModelForMaskedLM", {}, None),
    ("AutoModelForPreTraining", {}, None),
    (CLASSIFIER, {}, "classification"),
    (CLASSIFIER, {"id2label": {0: "score"}}, "reranking"),
    (CLASSIFIER, {"problem_type": "regression"}, "regression"),
    (CLASSIFIER, {"problem_type": "multi_label_classification"}, "multi-label"),
    ("AutoModelForTokenClassification", {}, "tagging"),
    ("AutoModelForQuestionAnswering", {}, "question answering"),
    ("AutoModelForMultipleChoice", {}, "multiple choice|reranking"),
]


@pytest.mark.parametrize(("head", "options", "words"), HEADS)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_head_is_named_with_or_without_architectures(tmp_path, family, head, options, words):
    named = tmp_path / "named"
    write_encoder(named, family, head, **options)
    for folder in (named, altered(named, tmp_path / "unnamed", config={"architectures": None})):
        exits = exits_of(folder)
        assert not (exits and unsupported_head(folder))
        found = exits.task if exits else unsupported_head(folder)
        assert any(each in found for each in words.split("|")) if words else found is None


def test_a_tagger_with_a_pooler_is_known_by_its_labels(tmp_path):
    write_encoder(tmp_path / "a", id2label={0: "O", 1: "B-PER", 2: "I-PER"})
    unnamed = altered(tmp_path / "a", tmp_path / "b", config={"architectures": None})
    assert exits_of(unnamed).task == "tagging"


def test_a_custom_head_is_not_taken_for_a_bare_backbone(tmp_path):
    write_encoder(tmp_path / "a", head="AutoModel")
    extra = {"linear.weight": torch.ones(4, 16)}
    custom = altered(tmp_path / "a", tmp_path / "b", weights=lambda tensors: tensors.update(extra))
    assert "linear.weight" in unsupported_head(custom)


def test_renamed_classes_reach_transformers(tmp_path):
    write_encoder(tmp_path / "a")
    checkpoint = read_encoder(tmp_path / "a")
    checkpoint.exits = checkpoint.exits.model_copy(update={"class_names": ("x", "y", "z")})
    save_encoder(checkpoint, tmp_path / "b")
    assert transformers.AutoConfig.from_pretrained(tmp_path / "b").id2label == {0: "x", 1: "y", 2: "z"}
    assert json.loads((tmp_path / "b/config.json").read_bytes())["label2id"] == {"x": 0, "y": 1, "z": 2}
