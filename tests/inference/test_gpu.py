"""A CUDA device against the CPU."""

import numpy as np
import pytest
import torch
from helpers.tiny_lm import CONFIGS, middling, open_model

from haltwise import Policy

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("family", list(CONFIGS))]

DEVICE = "cuda"
QUESTIONS = [("Q: why?\n" * (1 + 9 * i) + f"{i}:", [" yes", " no", " a cat"][: 2 + i % 2]) for i in range(7)]
PROMPTS = ["Once upon a time", "A", "2 + 2 =", "Once upon"]
OPTIONS = {"max_new_tokens": 8, "stop_tokens": ()}


def pair(folders, family, dtype):
    seed = 1 if family == "huginn" else None
    return open_model(folders[family], seed=seed), open_model(
        folders[family], seed=seed, device=DEVICE, dtype=dtype
    )


def test_float32_gives_the_cpus_results(folders, family):
    cpu, gpu = pair(folders, family, torch.float32)
    np.testing.assert_allclose(gpu.record(QUESTIONS).logits, cpu.record(QUESTIONS).logits, atol=2e-3)
    policy = middling(cpu, "entropy")
    for options in (
        {},
        {"policy": policy},
        {"policy": policy, "lossless": True},
        {"temperature": 1, "top_p": 0.9},
    ):
        ours, expected = (model.generate(PROMPTS, **OPTIONS, **options) for model in (gpu, cpu))
        assert [one.token_ids.tolist() for one in ours] == [one.token_ids.tolist() for one in expected]


def test_bfloat16_scores_and_exits(folders, family):
    cpu, gpu = pair(folders, family, torch.bfloat16)
    record, exact = gpu.record(QUESTIONS), cpu.record(QUESTIONS)
    assert record.origin == exact.origin
    np.testing.assert_allclose(record.logits, exact.logits, rtol=0.1)
    policy = Policy("margin", float(np.median(record.signal("margin")[:, 0])) + 1e-3)
    assert ((gpu.predict(QUESTIONS, policy=policy).depths == 1) == (policy.depths(record) == 1)).all()


def test_bfloat16_generates(folders, family):
    cpu, gpu = pair(folders, family, torch.bfloat16)
    policy, texts = middling(cpu, "entropy"), ["The cat sat on the mat.", "A dog ran off with the ball!"]
    ours, exact = (model.measure_exits(texts, policy=policy, max_new_tokens=8) for model in (gpu, cpu))
    assert ours.full_perplexity == pytest.approx(exact.full_perplexity, rel=0.1)
    assert ours.real_perplexity == pytest.approx(exact.real_perplexity, rel=0.3)
    assert ours.real_depth < 4
    for lossless in (False, True):
        assert (
            gpu.bench_generation(
                PROMPTS, policy=policy, max_new_tokens=8, lossless=lossless, repeats=1
            ).tokens
            == 32
        )
