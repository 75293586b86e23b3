"""Running an exported folder as its user would, and comparing it with PyTorch and with transformers."""

import numpy as np
import onnxruntime
import pytest
import transformers
from helpers.tiny_encoder import drawn
from tokenizers import Tokenizer

import haltwise as hw

TEXTS = [text for text, _ in drawn(2700)[2500:]]


def in_runtime(folder, texts):
    batch = Tokenizer.from_file(str(folder / "tokenizer.json")).encode_batch(texts)
    feed = {
        "input_ids": [each.ids for each in batch],
        "attention_mask": [each.attention_mask for each in batch],
    }
    return onnxruntime.InferenceSession(folder / "model.onnx").run(
        None, {k: np.array(v) for k, v in feed.items()}
    )


def weights_of(graph):
    inner = (each.g for node in graph.node for each in node.attribute if each.HasField("g"))
    return [*graph.initializer, *(weight for each in inner for weight in weights_of(each))]


def splitting(record, readout, loops=-1):
    """A policy that stops some rows early and others not, with its threshold in a wide gap between values."""
    values = np.unique(record.signal(readout)[:, :loops])
    values = values[np.isfinite(values)]
    middle = values[len(values) // 3 : -len(values) // 3] if len(values) > 6 else values
    at = np.diff(middle).argmax()
    return hw.Policy(readout, middle[at : at + 2].mean())


def assert_equal_to_pytorch(model, policy, out, texts=TEXTS):
    hw.export(model, out=out, policy=policy)
    record = hw.load(model, device="cpu").record(texts)
    logits, depths = in_runtime(out, texts)
    assert depths.tolist() == policy.depths(record).tolist()
    np.testing.assert_allclose(logits, record.logits[np.arange(len(texts)), depths - 1], atol=1e-4)
    assert in_runtime(out, [texts[depths.argmin()]])[1] == depths.min()
    return depths


def their_pipeline(task, folder, **defaults):
    inputs = ["input_ids", "token_type_ids", "attention_mask"]
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "tokenizer.json"),
        pad_token="[PAD]",
        unk_token="[UNK]",
        model_input_names=inputs,
    )
    tokenizer.backend_tokenizer.no_padding()
    tokenizer.backend_tokenizer.no_truncation()
    return transformers.pipeline(task, str(folder), tokenizer=tokenizer, device="cpu", **defaults)


def assert_alike(ours, theirs):
    """The same lists, dicts and texts, and nearly the same numbers."""
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys()
        ours, theirs = [ours[key] for key in theirs], list(theirs.values())
    if isinstance(theirs, list):
        assert isinstance(ours, list)
        for pair in zip(ours, theirs, strict=True):
            assert_alike(*pair)
    else:
        assert ours == (theirs if isinstance(theirs, str) else pytest.approx(theirs, abs=1e-4)), (
            ours,
            theirs,
        )
