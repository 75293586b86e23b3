"""TRM and HRM: against their authors' outputs, against a naive twin, and through the commands."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers.tiny_encoder import write_table
from helpers.tiny_puzzles import HEADS, KINDS, PUZZLES, D, P, write_solver
from safetensors.torch import load_file

import haltwise as hw


def naive(arch, w, tokens, identifier=0):
    """One puzzle's probabilities [T, P, C] and halting logits [T], in NumPy."""
    prefix, size = arch.get("puzzle_emb_len", 2), D // HEADS

    def rms(h):
        return h / np.sqrt((h**2).mean(-1, keepdims=True) + 1e-5)

    def swiglu(h, name):
        gate, up = np.split(h @ w[f"{name}.gate_up_proj.weight"].T, 2, -1)
        return (gate / (1 + np.exp(-gate)) * up) @ w[f"{name}.down_proj.weight"].T

    def rope(h):
        turn = np.exp(1j * np.outer(np.arange(len(h)), 10_000.0 ** -np.arange(0, 1, 2 / size)))
        turned = (h[:, : size // 2] + 1j * h[:, size // 2 :]) * turn
        return np.c_[turned.real, turned.imag] if arch["pos_encodings"] == "rope" else h

    def attention(h, name):
        parts, heads = np.split(h @ w[f"{name}.qkv_proj.weight"].T, 3 * HEADS, -1), []
        for head in range(HEADS):
            q, k, v = parts[head::HEADS]
            scores = np.exp(rope(q) @ rope(k).T / size**0.5)
            heads.append(scores / scores.sum(1, keepdims=True) @ v)
        return np.hstack(heads) @ w[f"{name}.o_proj.weight"].T

    def level(name, h):
        for at in (f"{name}_level.layers.{index}" for index in range(arch[f"{name}_layers"])):
            h = (
                rms(h.T + swiglu(h.T, f"{at}.mlp_t")).T
                if arch.get("mlp_t")
                else rms(h + attention(h, f"{at}.self_attn"))
            )
            h = rms(h + swiglu(h, f"{at}.mlp"))
        return h

    own = np.r_[w["puzzle_emb.weights"][identifier], np.zeros(prefix * D - 12)].reshape(prefix, D)
    x = np.r_[own, w["embed_tokens.embedding_weight"][tokens]]
    x = D**0.5 * ((x + w["embed_pos.embedding_weight"]) / 2**0.5 if arch["pos_encodings"] == "learned" else x)
    high, low, probabilities, halting = w["H_init"], w["L_init"], [], []
    for _ in range(arch["halt_max_steps"]):
        for _ in range(arch["H_cycles"]):
            for _ in range(arch["L_cycles"]):
                low = level("L", low + high + x)
            high = level("H" if arch["H_layers"] else "L", high + low)
        z, (halt, go_on) = (
            high[prefix:] @ w["lm_head.weight"].T,
            w["q_head.weight"] @ high[0] + w["q_head.bias"],
        )
        s = np.where(z >= 0, z + 1, 1 / (1 + np.abs(z)))
        probabilities.append(s / s.sum(1, keepdims=True))
        halting.append(halt if arch.get("no_ACT_continue", not arch["H_layers"]) else halt - go_on)
    return np.array(probabilities), np.array(halting)


@pytest.mark.parametrize("kind", KINDS)
def test_it_equals_its_naive_twin_and_exits_as_recorded(kind, tmp_path):
    arch, weights = write_solver(tmp_path, kind)
    record = (model := hw.load(tmp_path, device="cpu")).record(PUZZLES)
    for row in range(3):
        probabilities, halting = naive(arch, weights, PUZZLES[row])
        np.testing.assert_allclose(torch.tensor(record.logits[row]).softmax(-1), probabilities, atol=1e-3)
        np.testing.assert_allclose(record.gate_logits[row], halting, atol=1e-3)
    policy = hw.Policy("halt", float(np.median(record.signal("halt")[:, 0])))
    depths = model.predict(PUZZLES, policy=policy, batch_size=8).depths
    assert depths.tolist() == policy.depths(record).tolist() and len(set(depths)) > 1


@pytest.mark.parametrize("name", ["tiny-trm", "tiny-trm-mlp", "tiny-hrm"])
def test_it_equals_its_authors_code(name):
    if "HALTWISE_TEST_DATA" not in os.environ:
        pytest.skip("HALTWISE_TEST_DATA does not name the folder of reference checkpoints")
    folder = Path(os.environ["HALTWISE_TEST_DATA"], "checkpoints", name)
    expected = load_file(folder / "expected.safetensors")
    record = hw.load(folder, device="cpu").record(expected["inputs"])
    np.testing.assert_allclose(
        torch.tensor(record.logits).log_softmax(-1), expected["log_probabilities"], atol=1e-3
    )
    halting = expected["q_halt"] - expected["q_continue"] * (name == "tiny-hrm")
    np.testing.assert_allclose(record.gate_logits, halting, atol=1e-3)


def write_arrays(folder, labels, identifiers):
    """Two rows for each puzzle, and two puzzles in each group."""
    (folder / "test").mkdir(parents=True)
    arrays = {
        "inputs": PUZZLES.astype(np.uint8),
        "labels": labels.astype(np.uint8),
        "puzzle_identifiers": identifiers,
    }
    arrays |= {"puzzle_indices": np.arange(0, 41, 2), "group_indices": np.arange(0, 21, 2)}
    for name, array in arrays.items():
        np.save(folder / "test" / f"all__{name}.npy", array)
    (folder / "test" / "dataset.json").write_text(json.dumps({"ignore_label_id": 0}), encoding="utf-8")
    return folder


def test_a_table_an_npz_and_a_folder_give_one_record(cli, tmp_path):
    write_solver(model := tmp_path / "model")
    labels = PUZZLES.clip(min=2)
    rows = [["".join(map(str, each - 1)) for each in pair] for pair in zip(PUZZLES, labels, strict=True)]
    write_table(
        tmp_path / "a.csv",
        [(puzzle.replace("0", "."), answer) for puzzle, answer in rows],
        ("question", "answer"),
    )
    write_table(tmp_path / "b.csv", rows, ("quizzes", "solutions"))
    grids = {"inputs": PUZZLES, "labels": labels, "mask": labels > 0}
    np.savez(tmp_path / "a.npz", **{name: each.reshape(40, 4, 4) for name, each in grids.items()})
    expected = hw.load(model).record(PUZZLES, labels=labels)
    write_arrays(tmp_path / "a", labels, np.zeros(20, int))
    for number, task in enumerate(tmp_path / name for name in ("a.csv", "b.csv", "a.npz", "a")):
        out = tmp_path / f"{number}.safetensors"
        assert cli("record", model, "--task", task, "--out", out).code == 0
        np.testing.assert_allclose(hw.Trajectories.load(out).loss, expected.loss, atol=1e-5)
        assert cli("predict", model, task, "--json").json[0]["input"] == rows[0][0]
    summary = hw.evaluate(model, tmp_path / "a", out=tmp_path / "evaluation", loops=4)
    assert (summary.loops, summary.metric, summary.test_rows) == (4, "accuracy by position", 20)


def test_a_folder_gives_identifiers_groups_and_ignored_labels(cli, tmp_path):
    arch, weights = write_solver(model := tmp_path / "model", identifiers=20)
    task = write_arrays(tmp_path / "a", PUZZLES * (np.arange(P) < 9), np.arange(20))
    assert cli("record", model, "--task", task, "--out", tmp_path / "r.safetensors").code == 0
    record = hw.Trajectories.load(tmp_path / "r.safetensors")
    np.testing.assert_allclose(record.gate_logits[7], naive(arch, weights, PUZZLES[7], 3)[1], atol=1e-3)
    assert set(record.mask.sum(1)) == {9} and len(set(record.groups)) == 10
    with pytest.raises(hw.InputError, match="an embedding for each puzzle"):
        hw.load(model).predict(PUZZLES)


def test_what_cannot_be_run_is_refused(tmp_path):
    for message, changes in {
        "'other@Model' is not implemented": {"name": "other@Model"},
        "causal = True is not implemented": {"causal": True},
        "lack the tensor L_level.2": {"L_layers": 3},
    }.items():
        write_solver(tmp_path, **changes)
        with pytest.raises(hw.InputError, match=message):
            hw.load(tmp_path)
    write_solver(tmp_path, "mlp_t")
    for message, inputs in {
        "takes 16": PUZZLES[:, 1:],
        "token 11": PUZZLES + 1,
        "16 digits": ["1" * 16, "x" * 16],
    }.items():
        with pytest.raises(hw.InputError, match=message):
            hw.load(tmp_path).predict(inputs)
    write_solver(tmp_path / "any-length")
    model = hw.load(tmp_path / "any-length")
    for message, inputs in [
        ("81 digits.* has 80 characters.*leading zeros", ["1" * 80, "1" * 81, "1" * 81]),
        ("81 digits", ["1" * 80]),
        ("are one puzzle", PUZZLES[0]),
        ("are one puzzle", np.ones((9, 9), int)),
    ]:
        with pytest.raises(hw.InputError, match=message):
            model.predict(inputs)
    with pytest.raises(hw.InputError, match="solutions as strings"):
        model.record(["1" * 16], labels=[[1] * 16])
    (tmp_path / "model.safetensors").rename(tmp_path / "step_120")
    with pytest.raises(hw.InputError, match=r"never opens a pickle.*torch.load\('step_120'"):
        hw.load(tmp_path)
