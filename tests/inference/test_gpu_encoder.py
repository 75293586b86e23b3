"""Encoders on a CUDA device against the CPU."""

import numpy as np
import pytest
from helpers.tiny_encoder import drawn, write_encoder, write_table

import haltwise as hw

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-3), ("bfloat16", 0.2)])
def test_a_classifier_gives_the_cpus_logits(dtype, tolerance, tmp_path):
    write_encoder(tmp_path, "albert")
    texts = [text for text, _ in drawn(40, longest=50)]
    cpu, gpu = hw.load(tmp_path, device="cpu"), hw.load(tmp_path, device="cuda", dtype=dtype)
    np.testing.assert_allclose(gpu.record(texts).logits, cpu.record(texts).logits, atol=tolerance)


@pytest.mark.parametrize("heads_only", [False, True])
def test_fine_tuning_learns(heads_only, tmp_path, no_pages):
    write_encoder(tmp_path / "model", "bert", "AutoModel", spread=0.1)
    table, settings = (
        write_table(tmp_path / "train.csv", drawn(1500)),
        {"train.lr": 0.01, "train.head_lr": 0.05},
    )
    options = {"heads_only": heads_only, "overrides": settings | {"train.steps": 300}, "device": "cuda"}
    assert hw.finetune(tmp_path / "model", table, out=tmp_path / "out", **options).runs[0].accuracy > 0.6
