import json
import re

import numpy as np
import pytest

import haltwise as hw


def grids(seed, right=(0.3, 0.4, 0.5, 0.5), rows=800, cells=30):
    """Puzzles in which these fractions of the cells that count are right, loop by loop."""
    rng = np.random.default_rng(seed)
    labels, mask = rng.integers(9, size=(rows, cells)), rng.random((rows, cells)) < 0.8
    is_right = rng.random((rows, 1, cells)) < np.array(right)[:, None]
    logits = np.eye(9)[(labels[:, None] + ~is_right) % 9] * rng.uniform(1, 2, (*is_right.shape, 1))
    return hw.Trajectories.from_arrays(logits, labels=labels, mask=mask)


def by_hand(record):
    rows = zip(record.predictions, record.labels, record.mask, strict=True)
    return np.mean([(answers[:, mask] == labels[mask]).mean(1) for answers, labels, mask in rows], 0)


def test_puzzles_that_are_never_solved_are_scored_by_position_in_every_analysis():
    val, test = grids(0), grids(1)
    comparison, diagnosis, policy = hw.compare(val, test), hw.diagnose(val, test), hw.calibrate(val)
    for exits in (comparison.forced_exits, diagnosis.evidence.forced_exits, hw.evidence(test).forced_exits):
        assert exits.accuracy == exits.position_accuracy == pytest.approx(by_hand(test))
        assert exits.whole_accuracy == (0, 0, 0, 0)
    assert policy == hw.Policy.fixed(3)
    assert comparison.frontiers["fixed"].operating_point.max_depth == 3
    found = hw.audit(policy, test)
    assert (found.verdict, found.accuracy) == ("holds", pytest.approx(by_hand(test)[2]))
    assert hw.audit(hw.Policy.fixed(1), test).verdict == "broken"
    for text in (str(comparison), diagnosis.verdict, policy.calibration["statement"], found.statement):
        assert "fraction of a row's positions" in " ".join(text.split())


def test_all_or_nothing_stays_the_default_where_rows_are_solved_and_shows_positions_beside_it():
    val, test = (grids(seed, (0.8, 0.9, 0.97, 0.97)) for seed in (0, 1))
    comparison = hw.compare(val, test)
    assert comparison.forced_exits.accuracy == pytest.approx(test.correct.mean(0))
    assert [p.test.position_accuracy for p in comparison.frontiers["fixed"].points] == pytest.approx(
        by_hand(test)
    )
    assert re.search(rf"By position\D+{by_hand(test)[0]:.1%}", " ".join(hw.diagnose(val, test).findings))
    assert hw.compare(val, test, by_position=True).forced_exits.accuracy == pytest.approx(by_hand(test))
    blind = hw.calibrate(grids(0), by_position=False)
    assert blind == hw.Policy.fixed(1)
    assert re.search(r"Warning.*by position\D+\d", blind.calibration["statement"])


def test_without_labels_a_changed_position_counts_by_itself():
    def changing(seed):
        made = grids(seed, (0.3, 0.498, 0.5, 0.5))
        return hw.Trajectories.from_arrays(made.logits, mask=made.mask)

    assert hw.calibrate(changing(0), readouts=[]) == hw.Policy.fixed(3)
    assert hw.calibrate(changing(0), readouts=[], by_position=True) == hw.Policy.fixed(2)


def test_the_commands_and_the_report_score_by_position(cli, tmp_path):
    files = [tmp_path / "val.safetensors", tmp_path / "test.safetensors"]
    for seed, file in enumerate(files):
        (record := grids(seed, (0.8, 0.9, 0.97, 0.97))).save(file)
    for command in (["compare", *files], ["diagnose", *files, "--no-refit"], ["calibrate", files[0]]):
        assert json.loads(cli(*command, "--by-position", "--json").out)["by_position"]
    summary = hw.report(tuple(files), out=tmp_path / "page", by_position=True)
    assert summary.runs[0].accuracy == pytest.approx(by_hand(record)[-1], abs=1e-4)
    assert summary.runs[0].diagnosis.by_position and "positions that are right" in summary.finding


def test_rows_with_one_answer_have_no_positions():
    with pytest.raises(hw.InputError, match="many positions"):
        hw.calibrate(
            hw.Trajectories.from_arrays(np.random.default_rng(0).normal(size=(9, 3, 2))), by_position=True
        )
