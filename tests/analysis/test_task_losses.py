"""Each task's loss against values worked out by hand, and the validity of its certificate."""

import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import haltwise as hw
from haltwise.analysis.losses import Losses
from haltwise.analysis.metrics import choose_metric
from haltwise.core.entities import entities
from haltwise.core.tasks import ENCODER_TASKS
from haltwise.tasks.queries import ndcg

TAGS = ("O", "B-PER", "I-PER", "B-LOC", "I-LOC")


def record_of(answers, loss, classes=2, **more):
    """From answers [N, T] or [N, T, P]."""
    record = hw.Trajectories.from_arrays(np.eye(classes)[np.array(answers)], **more)
    return replace(record, origin=record.origin.model_copy(update={"loss": loss}))


def drops(record):
    return Losses.of(record, choose_metric(record, None)).drops


def test_label_f1():
    rows = [
        [[1, 0, 0], [1, 1, 1], [1, 1, 0]],  # one of two; two of two, with one too many
        [[0, 0, 0], [0, 0, 1], [0, 0, 0]],  # two empty sets agree
    ]
    np.testing.assert_allclose(drops(record_of(rows, "label F1")), [[1 / 3, 1 / 5, 0], [0, 1, 0]])


def test_entity_f1_is_not_hidden_by_the_outside_tag():
    last = "O B-PER I-PER O B-LOC O O O O O"
    earlier = [
        "O O O O O O O O O O",  # seven of ten tags are right, and no entity
        "O B-PER O O B-LOC O O O O O",  # one is cut short
        "O I-PER I-PER O B-LOC O O O O B-PER",  # an I- may begin one; the last position is masked
        "O B-PER B-PER O B-LOC I-PER O O O O",  # four entities, of which one is right
    ]
    rows = [[[TAGS.index(tag) for tag in each.split()] for each in (*earlier, last)]]
    mask = np.arange(10)[None] < 9
    record = record_of(rows, "entity F1", 5, class_names=TAGS, mask=mask)
    np.testing.assert_allclose(drops(record), [[1, 1 / 2, 0, 2 / 3, 0]])
    assert entities(np.array(rows[0][-1]), TAGS, mask[0]) == [(1, 2, "PER"), (4, 4, "LOC")]


@pytest.mark.parametrize("loss", ["top k", "top label"])
def test_the_share_of_the_top_that_a_query_loses(loss):
    # 0 is in the top. The first query loses one of its two at depth 1, and the second its only one.
    rows = [[0, 0], [1, 0], [0, 1], [1, 1], [1, 1], [1, 0], [0, 1]]
    found = drops(record_of(rows, loss, groups=[0] * 5 + [1] * 2))
    np.testing.assert_allclose([found[:5].mean(0), found[5:].mean(0)], [[0.5, 0], [1, 0]])


@pytest.mark.parametrize(("changed", "verdict"), [(429, "inconclusive"), (600, "broken")])
def test_an_audit_without_labels_does_not_count_parts_of_answers_as_whole_ones(changed, verdict):
    def answers(count):  # each of these rows changes by a third
        return np.array([[[1, 0], [1, 1]]] * count + [[[1, 1], [1, 1]]] * (1000 - count))

    policy = hw.calibrate(record_of(answers(300), "label F1", labels=answers(300)[:, 0]))
    # A binomial test would call 14.3% clearly more than the calibration's 10.2%.
    assert hw.audit(policy, record_of(answers(changed), "label F1")).verdict == verdict


def test_ndcg():
    best = 3 + 1 / np.log2(3)
    assert ndcg(np.array([2, 0, 1]), (3, 1, 0), 2) == pytest.approx(3 / np.log2(3) / best)
    assert ndcg(np.array([0, 1, 2]), (3, 1, 0), 10) == 1 and np.isnan(ndcg(np.array([0]), (0,), 5))


@pytest.mark.slow
@pytest.mark.parametrize("task", ENCODER_TASKS)
def test_a_certificate_holds_with_the_choice_between_arithmetics(task):
    simulate = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/task_certificates.py"))["simulate"]
    found = simulate(task, trials=40)
    assert found["broken"] <= 0.1 and found["int8"] > 0 and found["loss"] > 0.015  # it uses its budget
