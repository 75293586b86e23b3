"""Refilled batches for adapters that have no `merge`."""

from dataclasses import dataclass
from unittest.mock import patch

import numpy as np
import pytest
import torch
from helpers import adapter

import haltwise as hw

TEXTS = adapter.texts(600, longest=6)
POLICY = hw.Policy("margin", 5.0)


class Plain(adapter.Letters):
    merge = None


@dataclass
class Boxed:
    letters: torch.Tensor
    counts: torch.Tensor
    name: str = "the same in every batch"

    def __iter__(self):
        return iter((self.letters, self.counts))

    def __getitem__(self, index):
        return [*self][index]


class InAnObject(Plain):
    def step(self, state, loop):
        return Boxed(*super().step(state, loop))

    def select(self, state, rows):
        return Boxed(*super().select(state, rows))


class OnTheModule(Plain):
    """It is right as long as each batch runs to its end before the next starts."""

    def start(self, texts):
        self.letters, counts = super().start(texts)
        return None, counts

    def step(self, state, loop):
        return None, super().step((self.letters, state[1]), loop)[1]

    def select(self, state, rows):
        self.letters = self.letters[rows]
        return None, state[1][rows]


class KeepsAMask(Plain):
    """What it keeps would matter only for inputs that the trial does not see."""

    def start(self, texts):
        self.mask = torch.ones(3, 3)
        return super().start(texts)


class RowsSecond(Plain):
    """Its counts are [3, N], which in a batch of three looks like [N, 3]."""

    def start(self, texts):
        letters, counts = super().start(texts)
        return letters, counts.T

    def step(self, state, loop):
        letters, counts = super().step((state[0], state[1].T), loop)
        return letters, counts.T

    def observe(self, state, fields):
        return super().observe((state[0], state[1].T), fields)

    def select(self, state, rows):
        return state[0][rows], state[1][:, rows]


class WithAList(Plain):
    def step(self, state, loop):
        letters, counts = super().step((torch.as_tensor(state[0]), state[1]), loop)
        return letters.tolist(), counts

    def select(self, state, rows):
        return [state[0][row] for row in rows], state[1][rows]


class WithPlaces(Plain):
    """Each row holds its own place in the batch, by which it finds its letters."""

    def start(self, texts):
        return *super().start(texts), torch.arange(len(texts))

    def step(self, state, loop):
        letters, counts, places = state
        return letters, super().step((letters[places], counts), loop)[1], places

    def select(self, state, rows):
        return *super().select(state[:2], rows), torch.arange(len(rows))


@pytest.mark.parametrize(
    ("kind", "refills"),
    [
        (Plain, True),
        (InAnObject, True),
        *((each, False) for each in (OnTheModule, KeepsAMask, RowsSecond, WithAList, WithPlaces)),
    ],
)
def test_batches_refill_only_where_that_changes_no_result(kind, refills):
    module = kind()
    model, expected = hw.Model(module), hw.Model(kind()).predict(TEXTS, policy=POLICY, batch_size=1)
    for _ in range(2):  # the first also tries whether it is safe
        module.stepped.clear()
        found = model.predict(TEXTS, policy=POLICY, batch_size=16)
        for name in ("answers", "depths", "confidence"):
            assert np.array_equal(getattr(found, name), getattr(expected, name))
    first, last = ([rows for loop, rows, _ in module.stepped if loop == each] for each in (1, 4))
    assert sum(first) == len(TEXTS) and sum(last) == np.sum(expected.depths == 4)
    assert (np.mean(last) > 7) == refills


class WidthOnTheModule(Plain):
    """Like a causal mask that `start` builds, its width is that of the batch which started last."""

    def start(self, texts):
        letters, counts = super().start(texts)
        self.width = letters.shape[1]
        return letters, counts

    def step(self, state, loop):
        letters, counts = super().step(state, loop)
        return letters, counts + self.width


class GateOnTheModule(Plain):
    """Only its gate reads what the module keeps of a batch."""

    def start(self, texts):
        self.bias = torch.tensor([text.count("a") - 2.5 for text in texts])
        return super().start(texts)

    def observe(self, state, fields):
        gate = {"gate_logits": self.bias} if "gate_logits" in fields else {}
        return super().observe(state, fields) | gate

    def select(self, state, rows):
        self.bias = self.bias[rows]
        return super().select(state, rows)


@pytest.mark.parametrize(
    ("kind", "policy", "earlier"),
    [
        (WidthOnTheModule, POLICY, []),
        (WidthOnTheModule, POLICY, [text for text in TEXTS if len(text) == 6]),
        (GateOnTheModule, hw.Policy("gate", 0.6), []),
        (WithPlaces, POLICY, ["abcabc"] * 40),
        (WithPlaces, POLICY, ["abcabc"] * 40 + ["abc"]),
    ],
)
def test_no_adapter_passes_for_safe_by_the_luck_of_the_tried_rows(kind, policy, earlier):
    model = hw.Model(kind())
    model.predict(earlier, policy=policy, batch_size=16)
    found = model.predict(TEXTS, policy=policy, batch_size=16)
    with patch("haltwise.inference.backend.can_concatenate", return_value=False):
        expected = hw.Model(kind()).predict(TEXTS, policy=policy, batch_size=16)
    assert np.array_equal(found.depths, expected.depths)
    assert np.array_equal(found.logits, expected.logits)


def test_a_warm_up_on_equal_rows_does_not_rule_refilling_out():
    module = Plain()
    model = hw.Model(module)
    model.predict(["abcabc"] * 40 + ["abc"], policy=POLICY, batch_size=16)
    model.predict(TEXTS, policy=POLICY, batch_size=16)
    module.stepped.clear()
    model.predict(TEXTS, policy=POLICY, batch_size=16)
    assert np.mean([rows for loop, rows, _ in module.stepped if loop == 4]) > 7


def test_trying_draws_none_of_the_programs_random_numbers():
    class Noisy(Plain):
        def start(self, texts):
            letters, counts = super().start(texts)
            return letters, counts + torch.rand_like(counts)

    model, confidences = hw.Model(Noisy()), []
    for _ in range(2):
        torch.manual_seed(0)
        confidences.append(model.predict(TEXTS, policy=POLICY, batch_size=16).confidence)
    assert np.array_equal(*confidences)


def test_a_narrow_state_with_wide_layers_gets_small_batches():
    class Guesses(torch.nn.Linear):
        loops, select = 1, None

        def start(self, inputs):
            sizes.append(len(inputs))
            return inputs

        def step(self, state, loop):
            return state

        def observe(self, state, fields):
            return {"logits": state}

    for width, rows in [(9, 256), (512, 25)]:
        sizes = []
        hw.Model(Guesses(9, width)).predict(torch.zeros(300, 81, 9))
        assert max(sizes) == rows
