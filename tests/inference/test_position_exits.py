"""Positions that stop apart: the models that skip their work, the engine, and the certificate."""

import numpy as np
import pytest
import torch
from torch import nn

import haltwise as hw
from haltwise.models.lm.attention import CausalAttention, attention
from haltwise.models.lm.ouro import Ouro, OuroConfig
from haltwise.models.lm.positions import PositionOuro
from haltwise.models.transformer.network import LoopedTransformer, ModelSettings
from haltwise.models.transformer.positions import PositionTransformer
from haltwise.tasks.mano import Mano

LOOPS = 4
KINDS = {
    "the paper's": {},
    "the demo's": {"positions": "rope", "mlp": "swiglu", "bias": False, "inject": True, "norm_between": True},
}


class Rows:
    """Examples, with the shape by which haltwise knows an array."""

    def __init__(self, examples):
        self.examples, self.tokens, self.lengths = examples, examples.tokens, examples.lengths
        self.shape = self.tokens.shape

    def __len__(self):
        return len(self.tokens)

    def __getitem__(self, rows):
        return Rows(self.examples[rows])


def expressions(count=24):
    return Rows(Mano(modulus=5, difficulty=(1, 4), targets="each", test_examples=count).split("test"))


def transformer(kind="the demo's"):
    torch.manual_seed(0)
    sizes = {"loops": LOOPS, "layers": 2, "width": 16, "heads": 2, "weight_std": 0.4, "embedding_std": 0.5}
    network = LoopedTransformer(ModelSettings(**sizes, **KINDS[kind]), vocabulary=9, classes=8, gate="linear")
    return PositionTransformer(network).eval()


def ouro():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = OuroConfig(vocab_size=9, num_key_value_heads=2, max_position_embeddings=16, **sizes)
    return PositionOuro(Ouro(config).initialise()).eval()


def dense_transformer(model, tokens, depths):
    """Every layer runs every token, and a frozen one is put back as it was."""
    network, length = model.network, tokens.shape[1]
    x = embedded = network.embed(tokens, torch.arange(length))
    rope = None if network.rope_cos_sin is None else network.rope_cos_sin[:length]
    for loop in range(1, LOOPS + 1):
        frozen = (depths < loop)[..., None]
        h = entering = x + embedded if loop > 1 and network.settings.inject else x
        for layer in network.layers:
            h = entering.where(frozen, layer.finish(h, layer.attend(layer.project(h), rope, None)))
        x = x.where(frozen, network.leave_loop(h))
    return network.head(network.hidden(x))


def dense_ouro(model, tokens, depths):
    class Stale(CausalAttention):
        def attend(self, index, queries, keys, values, window=None):
            old = kept.get(index, (keys, values))
            kept[index] = [a.where(frozen[..., None], b) for a, b in zip(old, (keys, values), strict=True)]
            return attention(queries, *kept[index], causal=True)

    backend, kept = Stale(model.ouro.rotary, tokens, torch.float32), {}
    x = model.ouro.embed(tokens, backend)
    for loop in range(1, LOOPS + 1):
        frozen = (depths < loop)[..., None]
        x = x.where(frozen, model.ouro.loop(x, 1, backend))
    return model.ouro.head(x)


TWINS = {
    **{kind: (lambda kind=kind: transformer(kind), dense_transformer) for kind in KINDS},
    "ouro": (ouro, dense_ouro),
}


def frozen_at(model, inputs, depths):
    state = model.start(inputs)
    for loop in range(1, LOOPS + 1):
        state = model.step(model.freeze_positions(state, depths < loop), loop)
        seen = model.observe(state, ("logits",))
    return seen


@pytest.mark.parametrize("name", TWINS)
@pytest.mark.parametrize("training", [False, True])
def test_skipping_frozen_tokens_equals_running_and_discarding_them(name, training):
    make, dense = TWINS[name]
    model, inputs = make(), expressions()
    depths = torch.randint(1, LOOPS + 1, inputs.shape)
    with torch.set_grad_enabled(training):
        seen = frozen_at(model, inputs, depths)
        ours, naive = seen["logits"][seen["mask"]], dense(model, torch.tensor(inputs.tokens).long(), depths)
    torch.testing.assert_close(ours, naive[seen["mask"]], atol=1e-4, rtol=1e-4)
    if training:
        weights = list(model.layers.parameters())
        gradients = (torch.autograd.grad(each.sin().mean(), weights) for each in (ours, naive[seen["mask"]]))
        torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


def test_work_counts_the_loops_that_ran_and_the_keys_that_were_needed():
    inputs = expressions()
    inputs = inputs[np.flatnonzero(inputs.lengths == 4)[:1]]
    depths = torch.tensor([[1, 3, 1, 2, *[1] * 6]])
    assert frozen_at(ouro(), inputs, depths)["work"].item() == pytest.approx(7 / 4)
    # The first and third tokens are read once frozen. Keys and values are 2 of a layer's 12 width².
    assert frozen_at(transformer("the paper's"), inputs, depths)["work"].item() == pytest.approx(
        (7 + 2 / 6) / 4
    )


@pytest.mark.parametrize("name", TWINS)
def test_the_models_pass_the_checks_of_an_adapter(name):
    assert "passed every check" in hw.check_adapter(TWINS[name][0](), expressions())


def test_a_model_that_ignores_the_frozen_positions_fails_its_check():
    model = transformer()
    model.freeze_positions = lambda state, mask: state
    with pytest.raises(hw.InputError, match="frozen positions no longer change"):
        hw.check_adapter(model, expressions())


@pytest.mark.parametrize("batch_size", [1, 5, None])
@torch.no_grad()
def test_each_position_stops_at_its_first_confident_loop(batch_size):
    module, inputs = transformer(), expressions()
    tokens, real = torch.tensor(inputs.tokens).long(), np.arange(10) < inputs.lengths[:, None]
    depths = torch.full(inputs.shape, LOOPS)
    for loop in range(1, LOOPS):
        confident = dense_transformer(module, tokens, depths.clamp(max=loop)).softmax(-1).amax(-1) >= 0.6
        depths[confident & (depths == LOOPS)] = loop
    assert len(depths[real].unique()) == LOOPS

    policy = hw.Policy("top1", 0.6, per_position=True)
    out = hw.Model(module).predict(inputs, policy=policy, batch_size=batch_size)
    assert np.array_equal(out.position_depths[real], depths[real])
    assert np.array_equal(out.depths, np.where(real, depths, 0).max(1))
    assert np.array_equal(out.answers[real], dense_transformer(module, tokens, depths).argmax(-1)[real])
    record = hw.Model(module).record(inputs, policy=policy, batch_size=batch_size)
    assert np.array_equal(record.position_depths[real], depths[real])
    np.testing.assert_allclose(record.work[:, -1], out.work, rtol=1e-6)


@pytest.mark.parametrize("name", TWINS)
def test_a_later_token_cannot_change_an_earlier_answer_or_depth(name):
    model, inputs = hw.Model(TWINS[name][0]()), expressions()
    policy = hw.Policy("hidden_rms", 0.7, per_position=True)
    before = model.predict(inputs, policy=policy)
    inputs.tokens[:, 3:] = (inputs.tokens[:, 3:] + 1) % 9
    after = model.predict(inputs, policy=policy)
    np.testing.assert_allclose(before.logits[:, :3], after.logits[:, :3], atol=1e-4)
    assert np.array_equal(before.position_depths[:, :3], after.position_depths[:, :3])
    assert not np.allclose(before.logits[:, 3], after.logits[:, 3], atol=1e-3)


class Evidence(nn.Module):
    """Each position's logit grows by a given step at every loop. Inputs are [N, T, P]."""

    loops = LOOPS

    def start(self, inputs):
        steps = torch.as_tensor(inputs, dtype=torch.float32)
        return steps, torch.zeros_like(steps[:, 0])

    def step(self, state, loop):
        return state[0], state[1] + state[0][:, loop - 1]

    def observe(self, state, fields):
        return {"logits": torch.stack([torch.zeros_like(state[1]), state[1]], -1)}

    def select(self, state, rows):
        return state[0][rows], state[1][rows]

    def freeze_positions(self, state, mask):
        return state[0] * ~mask[:, None], state[1]


def evidence(rows, seed=0):
    rng = np.random.default_rng(seed)
    labels = rng.integers(2, size=(rows, 3))
    return 2.0 * (2 * labels[:, None] - 1) + 2 * rng.normal(size=(rows, LOOPS, 3)), labels


def test_without_its_own_count_a_rows_work_is_its_positions_mean_depth():
    steps = np.array([[[9, 0, 0], [0, 9, 0], [0, 0, 0], [0, 0, 1]]])
    out = hw.Model(Evidence()).predict(steps, policy=hw.Policy("top1", 0.9, per_position=True))
    assert out.position_depths.tolist() == [[1, 2, 4]]
    assert out.work[0] == pytest.approx(7 / 3)


@pytest.mark.parametrize(("labelled", "by_position"), [(True, False), (False, False), (True, True)])
def test_the_certificate_holds_on_new_rows(labelled, by_position):
    model, (everything, truth) = hw.Model(Evidence()), evidence(20_000, seed=99)
    full = model.predict(everything).answers

    def score(answers):
        right = answers == (truth if labelled else full)
        return right.mean() if by_position else right.all(1).mean()

    drops, works, known = [], [], {}
    for seed in range(12):
        inputs, labels = evidence(400, seed)
        options = {"max_drop": 0.05, "by_position": by_position}
        policy = hw.calibrate_positions(model, inputs, labels if labelled else None, **options)
        if policy.threshold not in known:
            known[policy.threshold] = model.predict(everything, policy=policy, batch_size=20_000)
        drops.append(score(full) - score(known[policy.threshold].answers))
        works.append(policy.calibration["work"])
    assert np.count_nonzero(np.array(drops) > 0.05) <= 1
    assert np.mean(drops) > 0.01 and max(works) < 3  # it does not hold by doing nothing


def test_a_certified_policy_is_saved_and_knows_its_model(tmp_path):
    module, inputs = transformer(), expressions(300)
    policy = hw.calibrate_positions(module, inputs, max_drop=0.3)
    assert policy.per_position and policy.calibration["statement"].startswith("Certified")
    policy.save(tmp_path / "policy.json")
    loaded = hw.Policy.load(tmp_path / "policy.json")
    assert loaded == policy and loaded.calibration == policy.calibration
    assert hw.Model(module).bench(inputs, policy=loaded, repeats=1).mean_depth < LOOPS
    with pytest.raises(hw.InputError, match="was calibrated for"):
        hw.Model(transformer("the paper's")).predict(inputs, policy=loaded)


def test_rows_that_choose_a_readouts_thresholds_do_not_test_them():
    policy = hw.calibrate_positions(Evidence(), *evidence(400), max_drop=0.1, readout="margin")
    assert (policy.name, policy.per_position, policy.calibration["n"]) == ("margin", True, 300)


def test_too_few_rows_give_full_depth_and_say_so():
    policy = hw.calibrate_positions(Evidence(), *evidence(20))
    assert policy == hw.Policy.fixed(LOOPS)
    assert "Give at least 368 rows" in policy.calibration["statement"]


def test_a_policy_for_positions_is_never_run_as_one_for_rows(tmp_path):
    policy, (inputs, labels) = hw.Policy("top1", 0.9, per_position=True), evidence(50)
    record = hw.Model(Evidence()).record(inputs, labels=labels)
    uses = [
        lambda: policy.depths(record),
        lambda: record.show(0, policy=policy),
        lambda: hw.audit(policy, record),
        lambda: hw.evidence(record, policy=policy),
        lambda: hw.export(Evidence(), out=tmp_path, policy=policy, inputs=torch.tensor(inputs)),
    ]
    for use in uses:
        with pytest.raises(hw.InputError, match="stops each position by itself"):
            use()
    unable = Evidence()
    unable.freeze_positions = None
    with pytest.raises(hw.InputError, match="no freeze_positions"):
        hw.Model(unable).predict(inputs, policy=policy)
    with pytest.raises(hw.InputError, match="no freeze_positions"):
        hw.calibrate_positions(unable, inputs)


def test_show_and_the_evidence_give_each_positions_depth(capsys):
    steps = np.array([[[9, 0, 0], [0, 9, 0], [0, 0, 0], [0, 0, 1]]])
    policy = hw.Policy("top1", 0.9, per_position=True)
    record = hw.Model(Evidence()).record(steps, labels=[[1, 1, 0]], difficulty=[[0, 0, 5]], policy=policy)
    record.show(0)
    assert "each position stopped: 1 2 4" in capsys.readouterr().out
    levels = [(each.label, each.depth, each.accuracy) for each in hw.evidence(record).positions]
    assert levels == [("0", 1.5, 1), ("5", 4, 0)]


def test_a_records_work_is_its_cost_everywhere():
    (inputs, labels), work = evidence(2000), np.tile([1, 1.25, 1.5, 1.75], (2000, 1))
    logits = hw.Model(Evidence()).record(inputs).logits
    record = hw.Trajectories.from_arrays(logits=logits, labels=labels, work=work)
    val, test = record.take(slice(1000)), record.take(slice(1000, None))
    policy = hw.calibrate(val, max_drop=0.1)
    assert 1 < policy.calibration["depth"] < 1.75
    assert hw.audit(policy, test).depth == pytest.approx(work[0][policy.depths(test) - 1].mean())
    assert [each.test.depth for each in hw.compare(val, test).frontiers["fixed"].points] == [
        1,
        1.25,
        1.5,
        1.75,
    ]
    assert hw.diagnose(val, test).budget <= 1.75
    with pytest.raises(hw.InputError, match="no positive number of loops"):
        hw.Trajectories.from_arrays(logits=logits, work=0 * work)


def test_training_per_position_freezes_and_logs_its_work():
    module, inputs = transformer(), expressions(64)
    log = hw.train(
        module, inputs, inputs.examples.targets, per_position=True, steps=40, lr=0.01, log_every=20
    )
    assert sum(log.loss[-1]) < sum(log.loss[0])
    assert log.work[-1][0] == pytest.approx(1) and 1 < log.work[-1][-1] < LOOPS
    assert len(log.to_pandas()) == 2 * LOOPS
    module.freeze_positions = None
    with pytest.raises(hw.InputError, match="no freeze_positions"):
        hw.train(module, inputs, inputs.examples.targets, per_position=True)
