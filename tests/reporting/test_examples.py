"""One row loop by loop, and results as DataFrames."""

import numpy as np
import pytest
from helpers import planted

import haltwise as hw

NAMES = ["no", "[red]yes\x1b[0m"]
LOGITS = np.log([[[0.6, 0.4], [0.3, 0.7], [0.05, 0.95], [0.01, 0.99]]] * 5)
RECORD = hw.Trajectories.from_arrays(LOGITS, labels=[NAMES[1]] * 5, class_names=NAMES)


def shown(capsys, record, row, **options):
    record.show(row, **options)
    return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]


def test_a_row_shows_its_answer_confidence_and_exit(capsys):
    lines = shown(capsys, RECORD, 3, policy=hw.Policy("top1", 0.9))
    assert "1 no 60.0% no" in lines
    assert [line[0] for line in lines if line.endswith("95.0% yes ← exit")] == ["3"]
    assert "[red]yes" in lines[-1] and "\x1b" not in "".join(lines)
    assert [line[0] for line in shown(capsys, RECORD, -1) if line.endswith("← final")] == ["2"]


def test_a_grid_is_drawn_as_a_grid(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    labels = np.tile(np.arange(9), (5, 1))
    answers = np.stack([np.where(labels == 4, 0, labels), labels], 1)
    record = hw.Trajectories.from_arrays(
        9 * np.eye(9)[answers], labels=labels, mask=labels != 8, class_names="abcdefghi"
    )
    cells = [line.strip("│ ") for line in shown(capsys, record, 0) if line.startswith("│")]
    assert cells[:6] == ["a b c", "d a*f", "g h ·", "a b c", "d e f", "g h ·"]
    assert cells[6:] == ["1 1 1", "1 2 1", "1 1 ·"]  # where each cell's answer became final


@pytest.mark.parametrize(
    "options", [{"row": 5}, {"row": 0.5}, {"row": 0, "shape": (2, 2)}, {"row": 0, "policy": "top1"}]
)
def test_what_cannot_be_shown_is_refused(options):
    with pytest.raises(hw.InputError):
        RECORD.show(**options)


def test_a_record_as_a_data_frame():
    frame = RECORD.to_pandas()
    last = frame[frame["row"] == 4]
    assert len(frame) == 20 and last["loop"].tolist() == [1, 2, 3, 4]
    assert last["answer"].tolist() == ["no", *NAMES[1:] * 3] and last["correct"].tolist() == [
        False,
        *[True] * 3,
    ]
    assert last["top1"].tolist() == pytest.approx([0.6, 0.7, 0.95, 0.99])


def test_every_analysis_as_a_data_frame():
    val, test = planted.split(0, 800)
    comparison, audit = hw.compare(val, test), hw.audit(hw.calibrate(val), test)
    assert set(comparison.to_pandas()["readout"]) == set(comparison.frontiers)
    assert hw.evidence(test).to_pandas()["accuracy"].tolist() == test.correct.mean(0).tolist()
    assert len(audit.to_pandas()) == 1
    diagnosis = hw.diagnose(val, test)
    assert diagnosis.to_pandas()["readout"].tolist() == [diagnosis.examined.readout, diagnosis.best.readout]
