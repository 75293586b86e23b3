"""Inputs and labels in the containers that people have, with the placeholders that data sets have."""

from collections import deque

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
import torch.nn.functional as F
from helpers import adapter, toy

import haltwise as hw

TEXTS = adapter.texts(40)
RIGHT = adapter.plain(TEXTS)
BACKWARDS = range(39, -1, -1)
CONTAINERS = {
    "tuple": tuple,
    "deque": deque,
    "object array": lambda values: np.array(values, object),
    "Series with another order": lambda values: pd.Series(values, index=BACKWARDS),
    "Series with gaps": lambda values: pd.Series(values, index=range(100, 180, 2)),
    "Series with repeats": lambda values: pd.Series(values, index=[0, 1] * 20),
    "categorical Series": lambda values: pd.Series(values, index=BACKWARDS, dtype="category"),
    "Index": pd.Index,
    "column of a Dataset": lambda values: datasets.Dataset.from_dict({"x": values})["x"],
    "Arrow array": pa.array,
    "Arrow column": lambda values: pa.table({"x": values})["x"],
}


@pytest.mark.parametrize("contain", CONTAINERS.values(), ids=CONTAINERS)
def test_a_container_is_read_by_position(contain):
    model = hw.Model(adapter.load())
    record = model.record(
        contain(TEXTS), labels=contain(RIGHT), difficulty=contain(list(range(40))), batch_size=7
    )
    assert record.correct[:, -1].all() and record.difficulty.tolist() == list(range(40))
    assert list(model.predict(contain(TEXTS)).answers) == list(model.predict(TEXTS).answers)


@pytest.mark.parametrize(
    "contain", [set, iter, lambda v: dict(enumerate(v)), lambda v: pd.DataFrame({"x": v})]
)
def test_a_container_without_positions_is_refused(contain):
    with pytest.raises(hw.InputError, match="list"):
        hw.Model(adapter.load()).predict(contain(TEXTS))


def test_a_language_model_reads_a_series_by_position_and_refuses_a_frame(ouro):
    prompts = pd.Series(["One", "Two and"], index=[1, 0])
    texts = [[one.text for one in ouro.generate(each, max_new_tokens=3)] for each in (prompts, list(prompts))]
    assert texts[0] == texts[1]
    for call in (ouro.generate, ouro.record_text, ouro.predict):
        with pytest.raises(hw.InputError, match="one of its columns"):
            call(prompts.to_frame("text"))


@pytest.mark.parametrize("placeholder", [-1, -100])
def test_a_position_with_a_placeholder_does_not_count(placeholder):
    inputs, model = torch.randn(6, 5, 6, generator=torch.Generator().manual_seed(0)), hw.Model(toy.Toy())
    labels = torch.arange(30).view(6, 5) % 4
    labels[:, 1], labels[2, 3] = placeholder, placeholder
    logits = torch.as_tensor(model.record(inputs).logits)  # [N, T, P, C]
    right = [F.cross_entropy(logits[row, -1], labels[row], ignore_index=placeholder) for row in range(6)]
    for record in (model.record(inputs, labels=labels), hw.Trajectories.from_arrays(logits, labels=labels)):
        np.testing.assert_allclose(record.loss[:, -1], right, atol=1e-5)


def test_rows_have_placeholders_throughout_or_not_at_all():
    logits = np.random.default_rng(0).normal(size=(4, 3, 2))
    assert not hw.Trajectories.from_arrays(logits, labels=[-1] * 4).labelled
    with pytest.raises(hw.InputError, match="row 2 has the label -100, which means that it has none"):
        hw.Trajectories.from_arrays(logits, labels=[0, 1, -100, 1])


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.float32])
def test_an_adapters_mask_may_be_of_ones_and_zeros(dtype):
    class Counting(toy.Toy):
        scale = 1

        def observe(self, state, fields):
            shown = super().observe(state, fields)
            return shown | {"mask": self.scale * shown["mask"].to(dtype)}

    inputs, policy = toy.inputs(12, positions=4), hw.Policy("top1", 0.8)
    ours, plain = hw.Model(Counting()), hw.Model(toy.Toy())
    np.testing.assert_array_equal(ours.record(inputs).signal("top1"), plain.record(inputs).signal("top1"))
    np.testing.assert_array_equal(*(each.predict(inputs, policy=policy).depths for each in (ours, plain)))
    Counting.scale = 7
    with pytest.raises(hw.InputError, match="mask must be true or 1"):
        ours.predict(inputs)
