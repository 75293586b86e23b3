"""Our scores, and our class for lm-evaluation-harness, against the harness's own class for transformers."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import tokenizers
import torch
from helpers.tiny_lm import SPECIAL, middling, open_model, write_checkpoint, write_json
from lm_eval.api.instance import Instance

from haltwise import InputError, Policy
from haltwise.harness import HaltwiseLM

PAIRS = [
    ("the cat sat on the", " mat"),
    ("the cat sat on the", " hat of the cat"),
    ("the cat sat on the \n", "mat"),
    ("the ca", "t sat on the mat"),  # a token spans the joint
    ("", "the cat"),
    ("<|endoftext|>the cat", " sat"),
    ("x" * 60, " the cat"),  # longer than the context
]


def requests(arguments):
    return [Instance("loglikelihood", {}, pair, index) for index, pair in enumerate(arguments)]


@pytest.fixture(scope="module", params=["plain", "adds BOS"])
def folder(request, tmp_path_factory):
    folder = write_checkpoint(
        tmp_path_factory.mktemp("merges"), "llama", vocab_size=280, max_position_embeddings=40
    )
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(
        ["the cat sat on the mat"] * 3, 280, show_progress=False, special_tokens=SPECIAL
    )
    if request.param == "adds BOS":
        start = [(SPECIAL[0], 0)]
        trained.post_processor = tokenizers.processors.TemplateProcessing(
            f"{SPECIAL[0]} $A", special_tokens=start
        )
    trained.save(str(folder / "tokenizer.json"))
    names = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": SPECIAL[0], "eos_token": SPECIAL[0]}
    write_json(folder / "tokenizer_config.json", names)
    return folder


@pytest.fixture(scope="module")
def theirs(folder):
    from lm_eval.models.huggingface import HFLM

    return HFLM(str(folder), device="cpu", dtype="float32")


def test_log_likelihoods(folder, theirs):
    model = open_model(folder)
    ours, expected = (side.loglikelihood(requests(PAIRS)) for side in (HaltwiseLM(model), theirs))
    np.testing.assert_allclose(ours, expected, atol=1e-3)
    scores = [model.score(prompt, [choice])[-1, 0] for prompt, choice in PAIRS[:-1]]
    np.testing.assert_allclose(scores, [total for total, _ in expected[: len(scores)]], atol=1e-3)


def test_rolling_perplexity_and_generation(folder, theirs):
    ours, texts = HaltwiseLM(folder, device="cpu"), requests([("the cat",), ("a dog, a cat; " * 9,)])
    expected = theirs.loglikelihood_rolling(texts)
    np.testing.assert_allclose(ours.loglikelihood_rolling(texts), expected, atol=2e-3)
    never_exits = HaltwiseLM(ours.model, policy=Policy("top1", 2))
    np.testing.assert_allclose(never_exits.loglikelihood_rolling(texts), expected, atol=2e-3)
    asked = requests([(text, {"until": ["a"], "max_gen_toks": 8}) for text in ("the cat", "on", "xy" * 30)])
    assert ours.generate_until(asked) == theirs.generate_until(asked)


def test_a_depth_or_a_policy(ouro, looped_tokens):
    expected, policy = ouro.score("2 + 2 =", [" 4"])[1, 0], middling(ouro, "entropy")
    counts = looped_tokens(ouro)
    [(total, _)] = HaltwiseLM(ouro, depth=2).loglikelihood(requests([("2 + 2 =", " 4")]))
    assert total == pytest.approx(expected, abs=1e-4)
    assert counts == [8, 8, 0, 0]
    [total] = HaltwiseLM(ouro, policy=policy).loglikelihood_rolling(requests([("Hello",)]))
    cost = ouro.measure_exits(["<|endoftext|>Hello"], policy=policy, max_new_tokens=1)
    assert np.exp(-total / 5) == pytest.approx(cost.real_perplexity, rel=1e-4)
    with pytest.raises(InputError, match="give a depth"):
        HaltwiseLM(ouro, policy=policy).loglikelihood(requests(PAIRS))
    with pytest.raises(InputError, match="beyond the full depth, 4"):
        HaltwiseLM(ouro, depth=5)


def test_greedy_continuations_are_recognised(ouro):
    [made] = ouro.generate([[5, 6]], max_new_tokens=3, stop_tokens=())
    ids = made.token_ids.tolist()
    found = HaltwiseLM(ouro)._loglikelihood_tokens(
        [(None, [5, 6], ids), (None, [5, 6], [*ids[:2], ids[2] ^ 1])]
    )
    assert [greedy for _, greedy in found] == [True, False]


@pytest.mark.slow
def test_the_harnesss_command(folders, tmp_path):
    rows = [{"q": f"{i} + 1 =", "choices": ["a", "b", "c"], "answer": i % 3} for i in range(30)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
    task = {
        "task": "toy",
        "output_type": "multiple_choice",
        "test_split": "test",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "rows.jsonl"}, "cache_dir": "cache"},
        "doc_to_text": "q",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }
    write_json(tmp_path / "toy.yaml", task)
    command = [sys.executable, "-m", "haltwise.harness", "--model", "haltwise", "--device", "auto"]
    command += ["--model_args", f"pretrained={folders['llama']},exits=1+3,depth=2", "--tasks", "toy.yaml"]
    command += ["--output_path", "out", "--log_samples"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"HF_HUB_OFFLINE": "1"}, check=True)
    [samples] = (tmp_path / "out").rglob("samples_toy*.jsonl")
    first = json.loads(samples.read_text(encoding="utf-8").splitlines()[0])
    expected = open_model(folders["llama"], exits=[1, 3]).score("0 + 1 =", [" a", " b", " c"])[1]
    np.testing.assert_allclose([float(total) for total, _ in first["filtered_resps"]], expected, atol=1e-3)


def test_neutral_arguments_are_accepted_and_others_are_named(ouro):
    ours = HaltwiseLM(ouro, trust_remote_code=True, parallelize=False, add_bos_token=True)
    assert ours.tok_encode("a")[0] == ours.eot_token_id
    plain = {"until": [], "max_gen_toks": 4}
    texts = ours.generate_until(requests([("Hi", plain), ("Hi", plain | {"num_beams": 1, "top_k": 50})]))
    assert texts[0] == texts[1]
    with pytest.raises(InputError, match="num_beams = 4"):
        ours.generate_until(requests([("Hi", plain | {"num_beams": 4})]))
    with pytest.raises(InputError, match="peft = 'adapter'"):
        HaltwiseLM(ouro, peft="adapter")


def test_samples_follow_the_harnesss_seed(ouro):
    def sampled(seed):
        torch.manual_seed(seed)
        options = {"until": [], "max_gen_toks": 12, "do_sample": True, "temperature": 1.0}
        return HaltwiseLM(ouro).generate_until(requests([("Hi", options)] * 2))

    assert sampled(1) == sampled(1)
    assert len({*sampled(1), *sampled(2)}) == 4


def test_every_kind_of_request_feeds_the_harnesss_cache(ouro):
    ours, cached = HaltwiseLM(ouro), {}
    ours.cache_hook.add_partial = lambda kind, arguments, result: cached.update({kind: (arguments, result)})
    asked = {
        "loglikelihood": ("Two and", " two"),
        "loglikelihood_rolling": ("Two and two",),
        "generate_until": ("Two", {"until": ["."], "max_gen_toks": 2}),
    }
    results = {kind: (each, getattr(ours, kind)(requests([each]))[0]) for kind, each in asked.items()}
    assert cached == results
