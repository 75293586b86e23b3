"""Each of an encoder's tasks as a kind of input, and the runner of an encoder in PyTorch."""

from pathlib import Path
from typing import Any

import torch

from haltwise.core.act import ACT
from haltwise.core.contest import Contest
from haltwise.core.tasks import ENCODER_TASKS, TaskName
from haltwise.inference.backend import ModelInfo, TorchBackend
from haltwise.inference.inputs.base import BATCH_VALUES
from haltwise.inference.inputs.candidates import DocumentCandidates, LabelCandidates
from haltwise.inference.inputs.label_sets import LabelSetInputs
from haltwise.inference.inputs.tags import TagInputs
from haltwise.inference.inputs.texts import TextInputs
from haltwise.inference.runner import Runner
from haltwise.models.encoder.checkpoint import EncoderCheckpoint, unsupported_head
from haltwise.models.encoder.header import ExitsHeader
from haltwise.models.encoder.tokenizer import EncoderTokenizer
from haltwise.utils.errors import InputError

INPUTS: dict[TaskName, type[TextInputs]] = {
    "classification": TextInputs,
    "multi-label": LabelSetInputs,
    "tagging": TagInputs,
    "reranking": DocumentCandidates,
    "zero-shot": LabelCandidates,
}


def text_inputs(
    tokenizer: EncoderTokenizer,
    exits: ExitsHeader,
    batch_tokens: int,
    most_padding: float,
    folder: Path | None = None,
) -> TextInputs:
    return INPUTS[exits.task](tokenizer, exits, batch_tokens, most_padding, folder)


def encoder_runner(
    checkpoint: EncoderCheckpoint, *, device: torch.device, dtype: torch.dtype
) -> Runner[TextInputs]:
    """The runner of an encoder that has a head, in PyTorch."""
    exits = checkpoint.exits
    if exits is None:
        if found := unsupported_head(checkpoint.folder):
            raise InputError(f"this encoder has {found}, which is not supported")
        raise InputError("this encoder has no head to answer with; train one with haltwise finetune")
    network = checkpoint.network.requires_grad_(False).to(device)
    network.cast(dtype)
    module: Any = ACT(network) if exits.act else network
    if ENCODER_TASKS[exits.task].is_contest:
        module = Contest(network, exits.top_k, exits.score_column)
    info = ModelInfo(
        fingerprints=lambda: checkpoint.fingerprints,
        step="loop" if checkpoint.config.is_looped else "layer",
        placement=(device, dtype),
    )
    batch_tokens = BATCH_VALUES[device.type] // network.width
    inputs = text_inputs(checkpoint.tokenizer, exits, batch_tokens, network.most_padding, checkpoint.folder)
    return Runner(TorchBackend(module, info), inputs)
