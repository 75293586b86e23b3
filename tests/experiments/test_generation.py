"""The certificate for generation: its validity in simulation, and its way from prompts to a policy."""

import numpy as np
import pytest
from helpers.tiny_lm import open_model

import haltwise as hw
from haltwise.analysis.generation import TextBound, Trial, certify, token_f1
from haltwise.core.certificate import GenerationCertificate

PROMPTS = [f"{number} + {number % 7} =" for number in range(120)]
OPTIONS = {"max_new_tokens": 4}


def test_token_f1():
    assert token_f1([1, 2, 2, 3], [3, 2, 2, 1]) == 1
    assert token_f1([1, 2, 2, 3], [2, 4]) == pytest.approx(2 * (1 / 4) * (1 / 2) / (1 / 4 + 1 / 2))
    assert token_f1([1], [2]) == 0


@pytest.mark.parametrize("difference", ["any", "f1"])
def test_validity_in_simulation(difference):
    """Threshold t changes a prompt's text with probability t. Under f1, a change costs 1/2 on average."""
    bound, rng = TextBound(difference, 0.1, 0.9), np.random.default_rng(0)
    chain = [hw.Policy("hidden_l2", threshold) for threshold in np.arange(0.005, 0.4, 0.01)]
    scale = 1 if difference == "any" else 0.5
    limits = {"difference": difference, "max_difference": bound.limit, "confidence": bound.confidence}
    figures = {"n": 300, "loops": 4, "depth": 4.0, "mean_difference": 0.0, "p_value": None}
    full = GenerationCertificate(**limits, **figures, generation={"max_new_tokens": 8})
    certified, tuned = [], []
    for _ in range(300):
        fragility, cost = rng.random(300), 1 if difference == "any" else rng.random(300)

        def run(policy, fragility=fragility, cost=cost):
            return Trial((fragility < policy.threshold) * cost * 1.0, np.array([4 - 5 * policy.threshold]))

        certified.append(scale * certify(chain, run, bound, full, 0).threshold)
        tuned.append(scale * max(each.threshold for each in chain if run(each).differences.mean() <= 0.1))
    assert np.mean(np.greater(certified, 0.1)) <= 0.1 < 0.3 < np.mean(np.greater(tuned, 0.1))
    assert np.mean(certified) > 0.05  # and it is not valid only by being useless


@pytest.fixture(scope="module")
def model(folders):
    """Its layers change the state little, so that some exits keep the text."""
    model = open_model(folders["llama"])
    for layer in model._network.layers[1:]:
        layer.mlp.down_proj.weight.data *= 0.25
        layer.self_attn.o_proj.weight.data *= 0.25
    return model


def differing(model, prompts, policy):
    full, early = (model.generate(prompts, policy=side, **OPTIONS) for side in (None, policy))
    return np.mean([a.text != b.text for a, b in zip(full, early, strict=True)])


def test_the_certified_policy_keeps_its_promise_on_new_prompts(model, caplog):
    policy = hw.calibrate_generation(model, PROMPTS, max_difference=0.25, **OPTIONS)
    found = policy.calibration
    assert found["n"] == 90 and found["p_value"] <= 0.05 and found["depth"] < 3.8
    assert "at most 25% of continuations differ" in found["statement"]
    assert "repeats counts once" in found["statement"]
    others = [f"{number} + {number % 7} =" for number in range(120, 320)]
    assert differing(model, others, policy) <= 0.25 < differing(model, others, hw.Policy.fixed(1))
    assert not caplog.text
    again = hw.calibrate_generation(model, [*PROMPTS[::-1], PROMPTS[0]], max_difference=0.25, **OPTIONS)
    assert (again, again.calibration) == (policy, found)
    model.generate(["1"], policy=policy, max_new_tokens=9, temperature=1)
    assert "max_new_tokens = 4" in caplog.text and "temperature = 0" in caplog.text
    with pytest.raises(hw.InputError, match="certified on generated text"):
        hw.audit(policy, model.record_text(PROMPTS[:3]))


def test_full_depth_where_no_exit_keeps_the_text(ouro):
    policy = hw.calibrate_generation(ouro, PROMPTS[:40], readouts=["entropy"], max_new_tokens=24)
    assert policy == hw.Policy.fixed(4)
    assert "The policy is full depth" in policy.calibration["statement"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompts": PROMPTS[:20] * 9}, "needs at least 39 different prompts, and there are 20"),
        ({"difference": "rouge"}, "unknown difference"),
        ({"max_difference": 5}, "max_difference"),
        ({"readouts": ["gate"]}, "this model lacks"),
        ({"readouts": "top1"}, "as a list"),
        ({"model": "a name"}, "haltwise.load"),
    ],
)
def test_bad_requests(model, options, message):
    with pytest.raises(hw.InputError, match=message):
        hw.calibrate_generation(**{"model": model, "prompts": PROMPTS} | options)


def test_one_command_gives_a_policy_that_generate_accepts(cli, folders, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("\n".join(PROMPTS), encoding="utf-8")
    common = (folders["huginn"], "--max-new-tokens", 4, "--chat")
    options = ("--file", prompts, "--out", tmp_path / "p.json", "--loops", 3, "--difference", "f1")
    found = cli("calibrate-generation", *common, *options, "--max-difference", 0.8, "--json").json
    assert found["p_value"] <= 0.05 and "token F1" in found["statement"]
    made = cli("generate", *common, "--policy", tmp_path / "p.json", "--file", prompts, "--json")
    depths = [depth for row in made.json for depth in row["depths"]]
    assert min(depths) < max(depths) == 3 and not made.err  # the policy brings its number of loops
