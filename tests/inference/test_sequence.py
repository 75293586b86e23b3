import numpy as np
import pytest
import torch
from helpers import tiny
from hypothesis import given
from hypothesis import strategies as st

import haltwise as hw
from haltwise.core.readouts import READOUTS, SignalTracker
from haltwise.inference.engine import Batches, unroll
from haltwise.models.transformer import live
from haltwise.models.transformer.live import LiveTransformer

EXAMPLES = tiny.TASK.split("test")


@pytest.fixture(scope="module", params=tiny.SHAPES)
def model(request, tmp_path_factory):
    return hw.load(tiny.saved(tmp_path_factory.mktemp("model"), request.param), device="cpu")


@pytest.fixture(scope="module")
def record(model):
    return model.record(EXAMPLES, labels=EXAMPLES.answers)


def middling(record, name):
    """A policy under which rows stop at several depths, and the rows that are not within rounding of it."""
    signal = record.signal(name)[:, :-1]
    nearest = np.nanmin(signal, 1) if record.stops(name) == "below" else np.nanmax(signal, 1)
    threshold = (
        1.5
        if name == "patience"
        else float(np.quantile(nearest, 0.75 if record.stops(name) == "below" else 0.25))
    )
    return hw.Policy(name, threshold), ~np.isclose(signal, threshold, rtol=1e-3).any(1)


def assert_replays(found, policy, record, clear):
    depths = policy.depths(record)
    assert clear.mean() > 0.9
    assert np.array_equal(found.depths[clear], depths[clear])
    assert np.array_equal(found.answers[clear], record.predictions[np.arange(len(record)), depths - 1][clear])


def test_the_record_equals_the_naive_network(model, record):
    network = model.module.network
    for row in range(12):
        hidden = tiny.naive_hidden(network, EXAMPLES.tokens[row, : EXAMPLES.lengths[row]])[-1]
        head = network.embedding.weight[:5] if network.settings.tied else network.unembedding.weight
        np.testing.assert_allclose(record.hidden[row], hidden, atol=2e-3)
        np.testing.assert_allclose(record.logits[row], hidden @ head.T, atol=5e-3)
        np.testing.assert_allclose(record.gate_logits[row], network.gate(hidden), atol=2e-3)


@pytest.mark.parametrize("name", READOUTS)
@pytest.mark.parametrize("batch_size", [None, 1, 13])
def test_live_exits_equal_the_replay(model, record, name, batch_size):
    order = np.random.default_rng(0).permutation(len(EXAMPLES))[: 40 if batch_size == 1 else None]
    policy, clear = middling(record, name)
    found = model.predict(EXAMPLES[order], policy=policy, batch_size=batch_size)
    assert len(set(found.depths)) > 1
    assert_replays(found, policy, record.take(order), clear[order])


@given(st.sampled_from(list(READOUTS)), st.integers(2, 60), st.integers(1, 5), st.integers(0, 99))
def test_batching_order_and_a_cap_change_nothing(model, record, name, batch_size, cap, seed):
    order = np.random.default_rng(seed).permutation(len(EXAMPLES))[:100]
    policy, clear = middling(record, name)
    policy = hw.Policy(name, policy.threshold, max_depth=cap)
    found = model.predict(EXAMPLES[order], policy=policy, batch_size=batch_size)
    assert_replays(found, policy, record.take(order), clear[order])


def tokens_entering(module, work):
    counts = []
    hook = module.register_forward_hook(lambda _, inputs, __: counts.append(inputs[0].shape[:-1].numel()))
    found = work()
    hook.remove()
    return counts, found


def test_only_the_tokens_of_running_rows_enter_the_block(model, record, monkeypatch):
    monkeypatch.setattr(model.module, "few_tokens", 0)
    policy, layers = middling(record, "margin")[0], model.module.layers
    counts, found = tokens_entering(layers[0].qkv, lambda: model.predict(EXAMPLES, policy=policy))
    assert sum(counts) == (found.depths * EXAMPLES.lengths).sum() < 0.8 * model.loops * EXAMPLES.lengths.sum()
    # In the loop where a row exits, only its last token finishes the last layer.
    counts, found = tokens_entering(layers[-1].down, lambda: model.predict(EXAMPLES, policy=policy))
    assert sum(counts) == ((found.depths - 1) * EXAMPLES.lengths + 1).sum()


def test_survivors_are_pooled_so_that_late_loops_run_on_full_batches(model, record, monkeypatch):
    steps, step = [], model.module.step
    monkeypatch.setattr(model.module, "step", lambda state, loop: steps.append(loop) or step(state, loop))
    found = model.predict(EXAMPLES, policy=middling(record, "margin")[0], batch_size=20)
    assert steps.count(1) == 8
    assert steps.count(5) <= 2 * (found.depths == 5).sum() / 20 + 1 < 8


def test_only_the_chosen_signal_is_computed(model, record):
    policy, gate = middling(record, "hidden_l2")[0], model.module.network.gate
    assert tokens_entering(gate, lambda: model.predict(EXAMPLES, policy=policy))[0] == []


def test_predictions_come_in_input_order_with_answer_and_depth(model):
    texts = ["* + 1 2 - 3 4", "+ 1 2", "- * 2 2 3"]
    together = model.predict(texts, policy=hw.Policy.fixed(2))
    assert list(together) == [model.predict([text], policy=hw.Policy.fixed(2))[0] for text in texts]
    assert [prediction.depth for prediction in together] == [2, 2, 2]
    assert len(model.predict([])) == 0


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ("+ 1 2", "list of inputs"),
        (["+ 1 2", "+ 1"], "input 2: .*lacks"),
        (["+ 1 " * 20 + "1"], "block holds 32"),
    ],
)
def test_bad_inputs_are_explained(model, inputs, cause):
    with pytest.raises(hw.InputError, match=cause):
        model.predict(inputs)


def test_a_policy_for_another_model_is_refused_unless_forced(model, tmp_path):
    other = hw.load(tiny.saved(tmp_path, width=8))
    policy = hw.calibrate(other.record(EXAMPLES))
    with pytest.raises(hw.InputError, match="calibrated for the model"):
        model.predict(["+ 1 2"], policy=policy)
    assert len(model.predict(["+ 1 2"], policy=policy, force=True)) == 1


def test_a_gate_readout_needs_a_gate(tmp_path):
    with pytest.raises(hw.InputError, match="reads gate_logits, which this model lacks"):
        hw.load(tiny.saved(tmp_path, gate=None)).predict(["+ 1 2"], policy=hw.Policy("gate", 0.5))


@given(st.lists(st.integers(1, 30), max_size=40), st.integers(1, 60), st.integers(1, 10))
def test_batches_hold_each_input_once_and_keep_to_their_size(tokens, most_tokens, most_rows):
    batches = list(Batches(list(range(len(tokens))), np.array(tokens, np.int64), most_tokens, most_rows))
    assert sorted(item for _, inputs in batches for item in inputs) == list(range(len(tokens)))
    for rows, _ in batches:
        assert len(rows) == 1 or (len(rows) <= most_rows and sum(tokens[row] for row in rows) <= most_tokens)


def test_a_folder_may_start_at_the_users_home(tmp_path, monkeypatch):
    tiny.saved(tmp_path / "model", "small")
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    assert hw.load("~/model", device="cpu").loops == hw.load(tmp_path / "model", device="cpu").loops


def test_rows_beyond_a_kernels_limit_attend_in_parts(model, record, monkeypatch):
    monkeypatch.setattr(live, "MAX_ATTENTION_ROWS", 50)
    assert len(record) > 50
    np.testing.assert_allclose(model.record(EXAMPLES).logits, record.logits, atol=1e-4)


def test_a_fitted_gate_still_replays_after_running_live_on_another_device():
    values = np.random.default_rng(0).normal(size=(40, 3, 4))
    record = hw.Trajectories.from_arrays(values, labels=np.arange(40) % 4, hidden=values)
    gate = hw.fit_gate(record)
    before = record.signal(gate)
    with torch.inference_mode():
        seen = {"hidden": torch.zeros(3, record.hidden.shape[-1], device="meta")}
        assert SignalTracker(gate).update(seen).is_meta
    assert np.array_equal(record.signal(gate), before)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", tiny.SHAPES)
@pytest.mark.parametrize(("batch_size", "few_tokens"), [(1, 2048), (13, 2048), (13, 100), (None, 0)])
def test_a_gpu_exits_where_the_cpus_record_says(tmp_path, shape, batch_size, few_tokens):
    record = hw.load(tiny.saved(tmp_path, shape), device="cpu").record(EXAMPLES)
    model = hw.load(tmp_path, device="cuda", dtype="float32")
    model.module.few_tokens = few_tokens
    for name in ("margin", "hidden_l2", "gate"):
        policy, clear = middling(record, name)
        assert_replays(model.predict(EXAMPLES, policy=policy, batch_size=batch_size), policy, record, clear)
    assert bool(model.module.graphed.graphs) == bool(few_tokens)


@pytest.mark.gpu
@pytest.mark.parametrize(("few_tokens", "compile"), [(4096, False), (0, False), (0, True)])
def test_bfloat16_stays_close_to_float32(few_tokens, compile):
    exact = LiveTransformer(tiny.network("paper", weight_std=0.1))
    rounded = LiveTransformer(tiny.network("paper", weight_std=0.1).cuda(), torch.bfloat16, compile=compile)
    rounded.few_tokens = few_tokens
    for want, found in zip(unroll(exact, EXAMPLES), unroll(rounded, EXAMPLES), strict=True):
        torch.testing.assert_close(found["logits"].cpu(), want["logits"], atol=0.1, rtol=0)


def test_thousands_of_loops_are_no_problem():
    class Counter:
        loops = 3000
        start = staticmethod(torch.tensor)
        step = staticmethod(lambda left, loop: left - 1)
        observe = staticmethod(
            lambda left, fields: {"logits": torch.stack([0 * left, (left <= 0).float()], 1)}
        )
        select = staticmethod(lambda left, rows: left[rows])

    found = hw.Model(Counter()).predict([2500.0, 1.0, 4000.0], policy=hw.Policy("margin", 1.0))
    assert list(found) == [(1, 2500), (1, 1), (0, 3000)]
