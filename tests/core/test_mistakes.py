"""What newcomers get wrong: arrays that are well formed but not what haltwise needs, and mistaken types."""

import re

import numpy as np
import pytest
import torch
from helpers.planted import gradual, gradual_arrays
from helpers.toy import Toy, inputs
from safetensors.numpy import save_file
from scipy.special import expit, softmax

import haltwise as hw

from_arrays = hw.Trajectories.from_arrays


def test_probabilities_in_place_of_logits_get_a_warning(caplog):
    probabilities = softmax(np.random.default_rng(0).normal(size=(20, 3, 4)), -1)
    from_arrays(np.log(probabilities))
    assert not caplog.text
    from_arrays(probabilities.astype(np.float16))
    assert re.search(r"logits.*probabilities.*log\b", caplog.text)


def test_a_gates_probabilities_get_a_warning(caplog):
    arrays = gradual_arrays(0, 20, width=2)
    from_arrays(**arrays)
    assert not caplog.text
    from_arrays(**arrays | {"gate_logits": expit(arrays["gate_logits"])})
    assert "before the sigmoid" in caplog.text


def test_other_files_of_arrays_say_how_to_save_a_record(tmp_path):
    np.save(tmp_path / "logits.npy", np.zeros((2, 3, 4)))
    save_file({"logits": np.zeros((2, 3, 4))}, tmp_path / "logits.safetensors")
    for name in ("logits.npy", "logits.safetensors"):
        with pytest.raises(hw.InputError, match=rf"{name}: .*np\.savez"):
            hw.Trajectories.load(tmp_path / name)


@pytest.mark.parametrize(("axes", "labelled"), [((1, 0, 2), False), ((0, 2, 1), True)])
def test_swapped_axes_that_no_shape_gives_away(cli, tmp_path, axes, labelled):
    arrays = gradual_arrays(0, 200)
    labels = {"labels": arrays["labels"]} if labelled else {}
    np.savez(tmp_path / "a.npz", logits=arrays["logits"].transpose(axes), **labels)
    outcome = cli("calibrate", tmp_path / "a.npz")
    assert outcome.code == 2
    assert re.search(r"a\.npz: .* seem swapped", outcome.err)


@pytest.mark.parametrize("commonest", [0.2, 0.9])
@pytest.mark.parametrize("rows", [3, 30, 300])
def test_a_model_at_chance_is_not_taken_for_swapped_axes(rows, commonest):
    for seed in range(20):
        rng = np.random.default_rng(seed)
        labels = np.where(rng.random(rows) < commonest, 0, rng.integers(5, size=rows))
        fading = rng.normal(size=(rows, 5, 5)) - 3 * np.arange(5)[:, None]  # swapped, it always answers 0
        assert len(from_arrays(fading, labels=labels)) == rows


def test_one_long_trajectory_is_recorded_with_a_notice(caplog):
    record = from_arrays(np.random.default_rng(0).normal(size=(1, 100, 3)))
    assert hw.calibrate(record) == hw.Policy.fixed(100)
    assert re.search(r"100 loops.*swap", caplog.text)


def test_a_list_of_tensors_is_an_array():
    logits = torch.arange(24.0).reshape(4, 3, 2).requires_grad_()
    assert np.array_equal(from_arrays([row.bfloat16() for row in logits]).logits, logits.detach())


def test_records_that_share_some_rows_get_a_notice(caplog):
    record = gradual(0, 100)
    hw.compare(record.take(slice(50)), record.take(slice(50, None)))
    few_kinds = [
        from_arrays(record.logits[rows], labels=record.labels[rows])
        for rows in np.random.default_rng(0).integers(3, size=(2, 100))
    ]
    hw.compare(*few_kinds)
    assert not caplog.text
    hw.compare(record.take(slice(60)), record.take(slice(40, None)))
    assert re.search(r"\b20 test rows.*validation", caplog.text)


def test_an_audit_at_another_full_depth_is_refused():
    policy, new = hw.calibrate(gradual(0, 100), certify=False, readouts=["margin"]), gradual(1, 100)
    with pytest.raises(hw.InputError, match="full depth 6, not 5"):
        hw.audit(policy, from_arrays(new.logits[:, :5]))


def test_a_percentage_as_a_threshold_gets_a_notice(caplog):
    hw.Policy("top1", 1)
    assert not caplog.text
    hw.Policy("top1", 90)
    assert "never reaches 90" in caplog.text


@pytest.mark.parametrize("positions", [None, 3])
def test_nan_logits_in_a_live_run_get_a_notice_and_spoil_no_other_row(caplog, positions):
    class Padded(Toy):
        def observe(self, state, fields):
            shown = super().observe(state, fields)
            if "mask" in shown:
                shown["logits"][~shown["mask"]] = torch.nan
            return shown

    model, rows, policy = hw.Model(Padded()), inputs(8, positions), hw.Policy("margin", 1.0)
    sound = model.predict(rows, policy=policy)
    assert not caplog.text
    rows[5] = torch.nan
    spoilt = model.predict(rows, policy=policy)
    assert re.search(r"NaN.*\b1\b.*index 5", caplog.text)
    assert [spoilt[row] for row in range(8) if row != 5] == [sound[row] for row in range(8) if row != 5]


@pytest.mark.parametrize("pooled", [False, True])
def test_a_live_run_takes_an_attention_mask_of_integers(pooled):
    class Masked(Toy):
        def observe(self, state, fields):
            shown = super().observe(state, fields)
            return {
                "logits": shown["logits"].mean(1) if pooled else shown["logits"],
                "mask": shown["mask"].long(),
            }

    assert hw.Model(Masked()).predict(inputs(8, 3)).answers.shape == ((8,) if pooled else (8, 3))


VAL, TEST, MODEL = gradual(0, 20), gradual(1, 20), hw.Model(Toy())


@pytest.mark.parametrize(
    ("mistake", "mend"),
    [
        (lambda: MODEL.predict(inputs(2), policy="policy.json"), "Policy.load"),
        (lambda: hw.audit("policy.json", TEST), "Policy.load"),
        (lambda: hw.evidence(TEST, policy=0.5), "Policy.load"),
        (lambda: hw.Policy("margin", 2).depths(TEST.logits), "from_arrays"),
        (lambda: hw.Policy("fixed", 3), "Policy.fixed"),
        (lambda: hw.compare(VAL, TEST, targets=0.95), "targets as a list"),
        (lambda: hw.calibrate(VAL, gates=["mlp"]), "fit_gate"),
        (lambda: hw.calibrate(VAL, confidence=95), "0.95 for 95%"),
        (lambda: VAL.with_signals("my_signals:gini"), "@hw.readout"),
        (lambda: MODEL.record(inputs(2), readouts=["entropy"]), "@hw.readout"),
        (lambda: MODEL.record(torch.utils.data.DataLoader(inputs(2))), "DataLoader.*batches"),
        (lambda: MODEL.record({"x": inputs(2)}), "not a dict"),
        (lambda: hw.check_adapter(Toy(), {"x": inputs(8)}), "not a dict"),
        (lambda: VAL.take(5), "slice"),
        (lambda: from_arrays("val.npz"), "Trajectories.load"),
        (lambda: from_arrays(VAL.logits, labels=VAL.labels[:, None]), "of size 1"),
        (lambda: from_arrays(VAL.logits, labels=np.eye(5)[VAL.labels]), "one-hot"),
    ],
)
def test_a_mistaken_argument_is_told_its_mend(mistake, mend):
    with pytest.raises(hw.InputError, match=mend):
        mistake()
