"""Which head an encoder's checkpoint came with, as its tensors and its config.json show."""

import re

from haltwise.models.encoder.config import EncoderConfig
from haltwise.models.encoder.wrapped_config import WrappedConfig
from haltwise.models.weights import StoredTensors
from haltwise.utils.storage import Json

AnyConfig = EncoderConfig | WrappedConfig

# The first parts of the names of the tensors that only pretrain a backbone.
_PRETRAINING = (
    *("pooler", "cls", "predictions", "sop_classifier", "lm_head", "head", "decoder", "mlm_head"),
    *("vocab_transform", "vocab_layer_norm", "vocab_projector", "lm_predictions", "mask_predictions"),
    *("discriminator_predictions", "generator_predictions", "generator_lm_head"),
)
_TOKENS = "a token classification head"
_SPANS = "a question answering head"
_BY_ARCHITECTURE = {
    "ForTokenClassification": _TOKENS,
    "ForQuestionAnswering": _SPANS,
    "ForMultipleChoice": "a multiple choice head",
}
_BY_PROBLEM = {"multi_label_classification": "a multi-label head", "regression": "a regression head"}
_HEADLESS = ("Model", "ForMaskedLM", "ForPreTraining")


def classifier_size(config: AnyConfig, tensors: StoredTensors) -> int:
    """The number of logits of the family's sequence classifier, or 0 if the tensors hold none."""
    names = [f"{layer}.weight" for layer in config.classifier_layers]
    return next(iter(tensors[names[-1]].shape), 0) if all(name in tensors for name in names) else 0


def other_head(config: AnyConfig, stored: Json, tensors: StoredTensors) -> str | None:
    """A phrase for a head that does not give one class for a text. None for one that does, or for no head."""
    known = (*config.backbone_parts, *_PRETRAINING)
    head = sorted(name for name in tensors if name.endswith(".weight") and name.split(".")[0] not in known)
    if not head:
        return None
    architecture = _architecture(config, stored)
    for ending, phrase in _BY_ARCHITECTURE.items():
        if architecture.endswith(ending):
            return phrase
    if architecture and not architecture.endswith("ForSequenceClassification"):
        return f"the custom head of {architecture}"
    size = classifier_size(config, tensors)
    if not size:
        return _head_by_tensors(head, tensors)
    if size == 1:
        return "a head with a single logit, as a reranker or a regression has"
    # A BERT that tags tokens may have been saved with a pooler, and then only its labels tell.
    if not architecture and _has_tags(stored):
        return _TOKENS
    problem = str(stored.get("problem_type") or "single_label_classification")
    if problem == "single_label_classification":
        return None
    return _BY_PROBLEM.get(problem, f"a head for the problem_type {problem}")


def _architecture(config: AnyConfig, stored: Json) -> str:
    """The class that saved the checkpoint, or "" if that says nothing of a head."""
    names = stored.get("architectures")
    name = str(names[0]) if isinstance(names, list) and names else ""
    return "" if name.removeprefix(config.class_prefix) in _HEADLESS else name


def _head_by_tensors(head: list[str], tensors: StoredTensors) -> str:
    if "qa_outputs.weight" in head:
        return _SPANS
    if head == ["classifier.weight"]:
        is_single = tensors["classifier.weight"].shape[:1] == [1]
        return "a head with a single logit, as a multiple choice model has" if is_single else _TOKENS
    return f"a custom head, with the tensor {head[0]}"


def _has_tags(stored: Json) -> bool:
    names = stored.get("id2label")
    labels = [str(name) for name in names.values()] if isinstance(names, dict) else []
    return "O" in labels and any(re.match(r"[BI](-|$)", label) for label in labels)
