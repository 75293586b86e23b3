"""What a user's adapter gets without asking: sorted and refilled batches, names, and a cheap fingerprint."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from helpers import adapter, tiny, toy
from torch.utils._python_dispatch import TorchDispatchMode

import haltwise as hw
from haltwise.core.states import tensors_in

TEXTS = adapter.texts(1500)
POLICY = hw.Policy("margin", 5.0)


class Unmerged(adapter.Letters):
    merge = None


def test_inputs_are_batched_by_length_and_answered_in_their_own_order():
    module, texts = adapter.Letters(), adapter.texts(600, longest=100)
    predictions = hw.Model(module, class_names=adapter.NAMES).predict(texts)
    assert predictions.answers.tolist() == adapter.plain(texts)
    padded = sum(rows * length for loop, rows, length in module.stepped if loop == 1)
    assert padded < 1.15 * sum(map(len, texts))  # in their own order it would be 1.9


def test_a_models_own_lengths_order_the_batches_and_are_recorded():
    class Counted(toy.Toy):
        def lengths(self, inputs):
            return inputs.any(-1).sum(1)

        def start(self, inputs):
            seen.extend(self.lengths(inputs).tolist())
            return super().start(inputs)

    seen, inputs = [], toy.inputs(40, positions=6)
    record = hw.Model(Counted()).record(inputs, batch_size=8)
    assert record.tokens.tolist() == inputs.any(-1).sum(1).tolist()
    assert seen == sorted(record.tokens)


def test_merging_refills_late_batches_and_changes_no_result(monkeypatch):
    monkeypatch.setattr("haltwise.inference.backend.can_concatenate", lambda *_: False)
    merged, apart = adapter.Letters(), Unmerged()
    ours, theirs = (hw.Model(each).predict(TEXTS, policy=POLICY, batch_size=32) for each in (merged, apart))
    for name in ("answers", "depths", "confidence"):
        assert np.array_equal(getattr(ours, name), getattr(theirs, name))
    last, unmerged = ([rows for loop, rows, _ in each.stepped if loop == 4] for each in (merged, apart))
    assert sum(last) == sum(unmerged) and 16 <= min(last[:-1]) <= max(last) <= 32
    assert len(last) < len(unmerged) / 2


def test_the_check_finds_a_merge_that_reorders_rows():
    class Backwards(adapter.Letters):
        def merge(self, states):
            return super().merge(states[::-1])

    assert "passed" in hw.check_adapter(adapter.Letters(), TEXTS)
    with pytest.raises(hw.InputError, match="merge"):
        hw.check_adapter(Backwards(), TEXTS)


@dataclass
class Boxed:
    parts: dict


@pytest.mark.parametrize(("values", "rows"), [(10, 256), (2**12, 64), (2**18, 8)])
def test_a_large_state_gets_small_batches_on_a_cpu(values, rows):
    class Wide:
        loops = 1

        def start(self, inputs):
            return [Boxed({"x": torch.empty(len(inputs), values)})]

        def step(self, state, loop):
            sizes.append(len(state[0].parts["x"]))
            return state

        def observe(self, state, fields):
            return {"logits": torch.zeros(sizes[-1], 2)}

        select = None

    sizes = []
    hw.Model(Wide()).predict(torch.zeros(512))
    assert set(sizes) == {rows}


def test_confidence_is_the_top_probability_at_the_exit():
    model = hw.Model(adapter.Letters())
    predictions, record = model.predict(TEXTS, policy=POLICY), model.record(TEXTS)
    at_exit = torch.from_numpy(record.logits[np.arange(len(TEXTS)), predictions.depths - 1])
    np.testing.assert_allclose(predictions.confidence, at_exit.softmax(-1).amax(-1), rtol=1e-6)
    frame = predictions.to_pandas()
    assert list(frame) == ["answer", "depth", "confidence"] and frame["depth"].tolist() == [
        *predictions.depths
    ]


def test_labels_may_be_names_and_the_names_are_stored(tmp_path):
    hw.Model(adapter.Letters()).record(TEXTS, labels=adapter.plain(TEXTS)).save(tmp_path / "r.safetensors")
    record = hw.Trajectories.load(tmp_path / "r.safetensors")
    assert record.class_names == adapter.NAMES and record.correct[:, -1].all()
    with pytest.raises(hw.InputError, match=r"'bea'.*bee"):
        hw.Model(adapter.Letters()).record(TEXTS[:2], labels=["ant", "bea"])


def trained(module):
    module.head(torch.ones(6)).sum().backward()
    torch.optim.SGD(module.parameters(), lr=0.1).step()


@pytest.mark.parametrize(
    "change",
    [
        trained,
        lambda module: module.head.bias.data.add_(1e-3),  # which PyTorch does not count as a change
        lambda module: module.load_state_dict({name: 2 * each for name, each in module.state_dict().items()}),
        lambda module: setattr(module.head, "weight", torch.nn.Parameter(torch.ones(4, 6))),
    ],
)
def test_a_policy_refuses_weights_that_changed_after_it_ran(change):
    model, inputs = hw.Model(toy.Toy()), toy.inputs(400)
    policy = hw.calibrate(model.record(inputs), max_drop=0.1)
    model.predict(inputs[:1], policy=policy)
    change(model.module)
    with pytest.raises(hw.InputError, match="calibrated for"):
        model.predict(inputs[:1], policy=policy)


def test_a_certified_call_reads_few_of_the_weights_that_it_checks():
    class Counting(TorchDispatchMode):
        """The values that operations take in, where they do more than make a view."""

        values = 0

        def __torch_dispatch__(self, operation, types, arguments=(), named=None):
            if not operation.is_view:
                self.values += sum(each.numel() for each in tensors_in(arguments))
            return operation(*arguments, **named or {})

    module = toy.Toy()
    module.unused = torch.nn.Parameter(torch.ones(2**20))
    model = hw.Model(module)
    inputs = toy.inputs(400)
    policy = hw.calibrate(model.record(inputs), max_drop=0.1)
    with Counting() as unchanged:
        model.predict(inputs[:1], policy=policy)
    with Counting() as first:
        hw.Model(module).predict(inputs[:1], policy=policy)
    assert 100 * unchanged.values < module.unused.numel() < first.values


def test_our_own_sequence_model_passes_the_check(tmp_path):
    inputs = ["1", "+ 1 2", "* 3 + 1 4", "- 2 2", "+ * 1 2 - 3 4"]
    assert "passed every check" in hw.check_adapter(hw.load(tiny.saved(tmp_path), device="cpu"), inputs)


def test_our_own_language_models_pass_the_check(model):
    questions = [("Is it " + "very " * count + "so?", [" yes", " no way"]) for count in range(5)]
    assert "passed every check" in hw.check_adapter(model, questions)
