"""Which head an encoder's checkpoint came with, as its tensors and its config.json show."""

import re
from typing import NamedTuple

from haltwise.core.tasks import ENCODER_TASKS, TaskName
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
_SPANS = "a question answering head"
_BY_ARCHITECTURE = {"ForQuestionAnswering": _SPANS, "ForMultipleChoice": "a multiple choice head"}
_BY_PROBLEM: dict[str, TaskName] = {
    "single_label_classification": "classification",
    "multi_label_classification": "multi-label",
}
_HEADLESS = ("Model", "ForMaskedLM", "ForPreTraining")


class Head(NamedTuple):
    """A head that haltwise can run."""

    task: TaskName
    size: int  # of its logits


def own_head(config: AnyConfig, stored: Json, tensors: StoredTensors) -> Head | str | None:
    """A phrase stands for a head that is not supported. A backbone that was only pretrained gives None."""
    known = (*config.backbone_parts, *_PRETRAINING)
    head = sorted(name for name in tensors if name.endswith(".weight") and name.split(".")[0] not in known)
    if not head:
        return None
    architecture = _architecture(config, stored)
    for ending, phrase in _BY_ARCHITECTURE.items():
        if architecture.endswith(ending):
            return phrase
    if architecture and not architecture.endswith(
        tuple(task.architecture for task in ENCODER_TASKS.values())
    ):
        return f"the custom head of {architecture}"
    size = _size(config, "classification", tensors)
    # A BERT that tags tokens may have been saved with a pooler, and then only its labels tell.
    could_tag = architecture.endswith("TokenClassification") or (
        not architecture and (not size or _has_tags(stored))
    )
    if could_tag and (tags := _size(config, "tagging", tensors)) > 1:
        return Head("tagging", tags)
    if could_tag or not size:
        return _head_by_tensors(head, tensors)
    if size == 1:
        return Head("reranking", 1)
    problem = str(stored.get("problem_type") or "single_label_classification")
    return Head(_BY_PROBLEM[problem], size) if problem in _BY_PROBLEM else f"a head for {problem}"


def _size(config: AnyConfig, task: TaskName, tensors: StoredTensors) -> int:
    """The number of logits of the family's head for a task, or 0 if the tensors hold none."""
    names = [f"{layer}.weight" for layer in config.head_layers(ENCODER_TASKS[task])]
    return next(iter(tensors[names[-1]].shape), 0) if all(name in tensors for name in names) else 0


def _architecture(config: AnyConfig, stored: Json) -> str:
    """The class that saved the checkpoint, or "" if that says nothing of a head."""
    names = stored.get("architectures")
    name = str(names[0]) if isinstance(names, list) and names else ""
    return "" if name.removeprefix(config.class_prefix) in _HEADLESS else name


def _head_by_tensors(head: list[str], tensors: StoredTensors) -> str:
    if "qa_outputs.weight" in head:
        return _SPANS
    if head == ["classifier.weight"] and tensors["classifier.weight"].shape[:1] == [1]:
        return "a head with a single logit, as a multiple choice model has"
    return f"a custom head, with the tensor {head[0]}"


def _has_tags(stored: Json) -> bool:
    names = stored.get("id2label")
    labels = [str(name) for name in names.values()] if isinstance(names, dict) else []
    return "O" in labels and any(re.match(r"[BI](-|$)", label) for label in labels)
