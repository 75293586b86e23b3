import operator
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from haltwise import InputError
from haltwise.tasks.file_task import FileTask
from haltwise.tasks.mano import Mano
from haltwise.tasks.parity import Parity
from haltwise.tasks.sequence import NO_TARGET

APPLY = {"+": operator.add, "-": operator.sub, "*": operator.mul}


def evaluate(symbols, start, modulus, closed):
    """A recursive evaluator. `closed` gets the value of the largest sub-expression ending at a place."""
    if symbols[start] in APPLY:
        left, middle = evaluate(symbols, start + 1, modulus, closed)
        right, end = evaluate(symbols, middle + 1, modulus, closed)
        value = APPLY[symbols[start]](left, right) % modulus
    else:
        value, end = int(symbols[start]), start
    closed[end] = value
    return value, end


def symbols_of(task, examples):
    names = task.vocabulary().symbols
    return [
        [names[token] for token in row[:n]] for row, n in zip(examples.tokens, examples.lengths, strict=True)
    ]


@given(st.integers(2, 40), st.integers(1, 12), st.integers(0, 1000))
def test_mano_targets_agree_with_a_second_evaluator(modulus, operations, seed):
    task = Mano(
        modulus=modulus, difficulty=(1, operations), targets="all", marker=False, test_examples=30, seed=seed
    )
    examples = task.split("test")
    for row, symbols in enumerate(symbols_of(task, examples)):
        closed = {}
        assert evaluate(symbols, 0, modulus, closed) == (examples.answers[row], len(symbols) - 1)
        assert examples.targets[row].tolist() == [
            closed.get(at, NO_TARGET) for at in range(examples.tokens.shape[1])
        ]
        assert sum(symbol in APPLY for symbol in symbols) == examples.difficulty[row]
        assert (
            task.encode(" ".join(symbols), task.vocabulary()) == examples.tokens[row, : len(symbols)].tolist()
        )


def test_the_left_child_takes_a_uniform_share_of_the_operations():
    task = Mano(difficulty=(4, 4), marker=False, test_examples=4000)
    ends = Counter(evaluate(symbols, 1, 23, {})[1] for symbols in symbols_of(task, task.split("test")))
    assert sorted(ends) == [1, 3, 5, 7]
    assert all(abs(count - 1000) < 100 for count in ends.values())


def test_the_papers_examples_have_a_constant_marker_and_one_target():
    task = Mano(test_examples=200)
    examples = task.split("test")
    for symbols, answer in zip(symbols_of(task, examples), examples.answers, strict=True):
        assert symbols[-1] == "="
        assert evaluate(symbols, 0, 23, {})[0] == answer
    assert ((examples.targets != NO_TARGET).sum(1) == 1).all()
    assert Counter(examples.difficulty.tolist()) == dict.fromkeys(range(1, 11), 20)


def test_parity_targets_are_each_prefixs_parity():
    task = Parity(difficulty=(1, 9), targets="all", marker=False, test_examples=90)
    examples = task.split("test")
    for row, bits in enumerate(symbols_of(task, examples)):
        assert examples.targets[row, : len(bits)].tolist() == [
            bits[: n + 1].count("1") % 2 for n in range(len(bits))
        ]
    assert task.encode("01 1", task.vocabulary()) == [0, 1, 1]


def test_splits_are_seeded_and_the_harder_one_lies_beyond_training():
    task = Mano(difficulty=(5, 6), harder=(7, 9), validation_examples=60, test_examples=60)
    assert np.array_equal(task.split("test").tokens, task.split("test").tokens)
    assert not set(task.split("test").ids) & set(task.split("validation").ids)
    assert set(task.split("harder").difficulty) == {7, 8, 9}
    assert [task.split_seed(name) for name in ("train", "validation", "test")] == [42, 43, 44]


def test_fresh_batches_depend_on_the_step_and_the_seed_alone():
    task = Mano(difficulty=(5, 6), train_examples=20)
    ids = [set(task.stream(20, seed)(step).ids) for seed, step in ((0, 0), (0, 0), (0, 1), (1, 0))]
    assert ids[0] == ids[1]
    assert not ids[0] & (ids[2] | ids[3] | set(task.split("train").ids))


def test_fixed_data_is_seen_once_a_pass_in_batches_of_even_size():
    task = Mano(difficulty=(4, 8), data="fixed", train_examples=250)
    batches = [task.stream(100, 0)(step) for step in range(5)]
    seen = np.concatenate([batch.ids for batch in batches])
    assert sorted(seen[:250]) == sorted(seen[250:]) == sorted(task.split("train").ids)
    assert seen[:250].tolist() != seen[250:].tolist()
    assert len({batch.lengths.sum() for batch in batches}) == 1


def test_ids_tell_examples_apart():
    examples = Mano(difficulty=(1, 2), test_examples=40_000, marker=False).split("test")
    assert len(set(examples.ids)) == len(np.unique(examples.tokens, axis=0))


@pytest.mark.parametrize("text", ["* - 12 2 4", "*-12 2 4", " ×\t− 12 02 4 = ", "* - 12 2 4=", "'* - 12 2 4"])
def test_an_expression_is_read_as_people_type_it(text):
    assert Mano().encode(text, Mano().vocabulary()) == [25, 24, 12, 2, 4, 26]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1 + 2", "complete before symbol 2"),
        ("+ 1", "lacks 1 value"),
        ("+ 1 23", "'23' is not among"),
        ("/ 1 2", "'/' is not among"),
        ("+ 1 = 2", "may only end"),
        ("", "not 0"),
        ("+ " * 5000, "1,024 symbols"),
    ],
)
def test_a_malformed_expression_is_explained(text, cause):
    with pytest.raises(InputError, match=cause):
        Mano().encode(text, Mano().vocabulary())


def task_file(tmp_path, text):
    (tmp_path / "task.csv").write_bytes(text.encode())
    return FileTask(path=str(tmp_path / "task.csv"))


ROWS = [(f"a{a} b{b}", "None" if a > b else "007", a) for a in range(6) for b in range(6)] * 2
CLEAN = "input,target,difficulty\n" + "".join("{},{},{}\n".format(*row) for row in ROWS)


def test_a_task_file_is_split_with_duplicates_together(tmp_path):
    task = task_file(tmp_path, CLEAN)
    splits = [task.split(name) for name in ("train", "validation", "test")]
    assert [len(split) for split in splits] == [56, 8, 8]
    assert sum(len(set(split.ids)) for split in splits) == len(set().union(*(split.ids for split in splits)))
    test = splits[2]
    for symbols, answer, difficulty in zip(
        symbols_of(task, test), test.answers, test.difficulty, strict=True
    ):
        assert (" ".join(symbols), task.vocabulary().symbols[answer], difficulty) in ROWS


def test_a_task_file_from_a_spreadsheet_gives_the_same_examples(tmp_path):
    clean = task_file(tmp_path, CLEAN).split("test")
    saved = "\ufeffMy task;;\r\n" + CLEAN.replace(",", ";").replace("input", " Input").replace(
        "\n", "\r\n\r\n"
    )
    assert np.array_equal(task_file(tmp_path, saved).split("test").ids, clean.ids)


def test_targets_that_may_be_one_class_get_a_notice_and_nan_is_none(tmp_path, caplog):
    task_file(tmp_path, "input,target\na b,-1\na c,1\na d,10\na e,+\na f,-\n").vocabulary()
    assert not caplog.text
    assert task_file(tmp_path, "input,target\na b,1\na c,1.0\na d,Yes\na e,yes\n").vocabulary().classes == 4
    assert "'1' and '1.0'" in caplog.text and "'Yes' and 'yes'" in caplog.text


def test_a_missing_target_leaves_out_its_row_but_minus_one_is_a_target(tmp_path, caplog):
    task = task_file(tmp_path, "input,label\na - b,-1\na c,NA\na d,\na e,2\n")
    assert task.vocabulary().class_names == ("2", "-1") and "2, the first at line 3" in caplog.text


def test_a_difficulty_is_read_as_a_questions_is(tmp_path):
    task = task_file(tmp_path, "input;target;difficulty\na b;1;0.5\na c;2;Hard\na d;1;2\n")
    assert {task.split(name).difficulty.item() for name in ("train", "validation", "test")} == {0.5, 2, 3}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("input,output\na b,1\n", "no column named target"),
        ("input,target,difficulty\na b,1,tough\na c,2,1\n", "line 2: the difficulty must be a number"),
        ("input,target\nab,1\nac,2\n", "characters"),
        ("input,target\na b,1\na c,1\n", "different targets, not 1"),
        ("input,target\na b,1\na c,2\n", "too few"),
    ],
)
def test_a_bad_task_file_is_explained(tmp_path, text, cause):
    with pytest.raises(InputError, match=rf"task\.csv.*{cause}"):
        task_file(tmp_path, text).split("train")
