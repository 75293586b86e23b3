"""Scoring questions: the tree against one plain pass for each choice, and live exits against the record."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers.planted import certified
from helpers.tiny_lm import all_logits, altered, open_model
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from haltwise import InputError, Policy, Trajectories
from haltwise.inference.inputs.questions import Questions
from haltwise.inference.scoring import scorer, tree
from haltwise.inference.scoring import scorer as scoring
from haltwise.tasks.multiple_choice.questions import Question, QuestionSet

SHOTS = ("Q: one?\nA: yes\n\n", "Q: two?\nA: no\n\n", "Q: three?\nA: maybe\n\n")
CHOICES = (" a", " a cold wind", " a cat", " stone", " é")


def questions(count=12, **options):
    made = tuple(
        Question(
            f"Q: {'why ' * (i % 5)}{i}?\nA:", CHOICES[i % 2 : 3 + i % 3], i % 2, SHOTS[: i % 4], id=f"q{i}"
        )
        for i in range(count)
    )
    return replace(QuestionSet(made, "toy", "test", 7, {"shots": 3}, "characters"), **options)


def naive_scores(model, prompt, choices):
    start, columns = len(prompt.rstrip().encode()), []
    for choice in choices:
        ids = torch.from_numpy(model._tokenizer.encode([prompt + choice])[0])
        log_p = all_logits(model._network, ids[:-1]).log_softmax(-1)
        columns.append(log_p[:, torch.arange(len(ids) - 1), ids[1:]][:, start - 1 :].sum(1))
    return torch.stack(columns, 1).numpy()


def test_a_question_scores_the_same_alone_and_in_any_batch(model, monkeypatch):
    asked = questions(8)
    expected = [naive_scores(model, question.prompt(), question.choices) for question in asked.questions]
    records = [model.record(asked, batch_size=size) for size in (None, 1, 3)]
    monkeypatch.setattr(tree, "CPU_BLOCK", 7)
    monkeypatch.setattr(tree.BlockMask, "MAX_CACHED_COLUMNS", 20)
    monkeypatch.setattr(scoring, "CPU_LOGITS", 1000)
    for record in [*records, model.record(asked)]:
        for row, sums in enumerate(expected):
            found = record._columns["choice_sums"][row]
            np.testing.assert_allclose(found[:, : sums.shape[1]], sums, atol=3e-4)
            assert (found[:, sums.shape[1] :] == -np.inf).all()


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), min_size=1, max_size=6))
def test_a_tree_has_one_node_for_each_distinct_beginning(folders, sequences):
    network = open_model(folders["ouro"])._network
    made = tree.Tree([np.array(sequence) for sequence in sequences], network)
    assert len(made) == len({tuple(ids[: end + 1]) for ids in sequences for end in range(len(ids))})
    [(_, _, mask)] = made.blocks
    for ids, path in zip(sequences, made.paths, strict=True):
        assert made.ids[0, path].tolist() == ids
        assert made.positions[0, path].tolist() == list(range(len(ids)))
        assert (mask(None)[path[-1]] == 0).nonzero().flatten().tolist() == path.tolist()


def test_trailing_spaces_move_to_the_choice(ouro):
    assert (ouro.score("2 + 2 = ", ["4", "5"]) == ouro.score("2 + 2 =", [" 4", " 5"])).all()


def test_the_id_of_padding_is_an_ordinary_token(ouro):
    assert not np.allclose(ouro.score("a<|endoftext|>b", [" c"]), ouro.score("ab", [" c"]), atol=1e-2)
    assert (ouro.score("", ["hi"]) == ouro.score("<|endoftext|>", ["hi"])).all()


def test_the_record(ouro, tmp_path):
    asked = questions()
    ouro.record(asked, batch_size=5).save(tmp_path / "record.safetensors")
    record = Trajectories.load(tmp_path / "record.safetensors")
    assert record.labels.tolist() == [question.answer for question in asked.questions]
    assert record._columns["choice_lengths"][2].tolist() == [1, 11, 5, 5, 1]
    assert ((record._columns["choice_lengths"] == 0) == np.isinf(record.logits[:, 0])).all()
    np.testing.assert_allclose(
        record.logits[2, :, :5], record._columns["choice_sums"][2, :, :5] / [1, 11, 5, 5, 1]
    )
    assert record.origin.model_dump(exclude={"model", "weights", "tokenizer", "logits_cost"}) == {
        "dtype": "float32",
        "unit": "question",
        "prompt": {"shots": 3},
        "normalisation": "characters",
        "task": "toy",
        "split": "test",
        "seed": 7,
    }
    ids = torch.from_numpy(ouro._tokenizer.encode([asked.questions[3].prompt()])[0])
    last = torch.cat(ouro._network(ids[None]))[:, -1].detach()
    np.testing.assert_allclose(record.hidden[3], last, atol=1e-4)
    np.testing.assert_allclose(record.gate_logits[3], ouro._network.gate(last).detach(), atol=1e-4)
    part = ouro.record(replace(asked, questions=asked.questions[2:5]))
    assert (part.ids == record.ids[2:5]).all()
    assert (part.groups == record.groups[2:5]).all()
    np.testing.assert_allclose(part.logits, record.logits[2:5], atol=1e-4)


def test_the_head_and_huginns_coda_count_as_cost(folders):
    def flops(function, *arguments):
        with FlopCounterMode(display=False) as counter:
            function(*arguments)
        return counter.get_total_flops()

    model = open_model(folders["huginn"])
    network = model._network
    alone = tree.Tree([np.array([1])], network)
    state = network.embed(alone.ids, alone)
    loop = flops(network.loop, state, 1, alone)
    coda = flops(network.features, state, alone)
    head = flops(network.head, network.hidden(state))
    of_a_token = model.record_text([[1, 2, 3]]).origin.logits_cost
    assert of_a_token == pytest.approx((coda + head) / loop, rel=0.02)
    # The head reads only a question's choices, while the loops run over its prompt too.
    short, long = (model.record([("a b " * n, [" c", " d"])]).origin.logits_cost for n in (1, 10))
    assert coda / loop < long < short < of_a_token


def test_live_exits_are_those_of_the_record(model):
    asked = questions()
    record = model.record(asked)
    for name in record.readouts:
        values = np.unique(record.signal(name)[:, 2].astype(float).round(3))
        policy = Policy(name, 1 if name == "patience" else values[len(values) // 2] + 5e-4)
        live, depths = model.predict(asked, policy=policy), policy.depths(record)
        assert (live.depths == depths).all(), name
        assert (live.answers == record.predictions[np.arange(len(record)), depths - 1]).all(), name


def test_exits_really_skip_loops(model, looped_tokens):
    asked = [(chr(65 + i) + " is" * i, ["x", "yes"]) for i in range(10)]  # nothing is shared
    record = model.record(asked)
    policy = Policy("hidden_l2", float(np.median(record.signal("hidden_l2")[:, 1])))
    counts = looped_tokens(model)
    depths = model.predict(asked, policy=policy).depths
    assert len(set(depths)) > 1
    assert counts == [record.tokens[depths >= loop].sum() for loop in range(1, 5)]


def test_shared_shots_are_computed_once_and_the_head_only_where_needed(ouro, looped_tokens, monkeypatch):
    counts, read = looped_tokens(ouro), []
    ouro._network.lm_head.register_forward_hook(lambda _, inputs, __: read.append(len(inputs[0])))
    monkeypatch.setattr(scorer, "CPU_BATCH_TOKENS", 20)  # fewer than the shots have
    ouro.predict([Question(f"{letter}?", tuple("ABCD"), shots=SHOTS) for letter in "vwxyz"])
    assert counts == [len("".join(SHOTS)) + 5 * 2] * 4
    assert read == [5]


def test_batches_are_sized_in_tokens(ouro, monkeypatch):
    monkeypatch.setattr(scorer, "CPU_BATCH_TOKENS", 100)
    batches = ouro._runner.inputs.batches(Questions.of([(chr(65 + i) * 30, ["x", "y"]) for i in range(10)]))
    assert [len(rows) for rows, _ in batches] == [3, 3, 3, 1]


def test_a_threshold_of_one_never_exits_early_in_bfloat16(folders, tmp_path):
    def saturate(tensors):
        tensors["model.early_exit_gate.bias"].fill_(30)

    model = open_model(altered(folders["ouro"], tmp_path, weights=saturate), dtype=torch.bfloat16)
    depths = [model.predict([("a", ["b", "c"])], policy=Policy("gate", at))[0].depth for at in (0.99, 1.0)]
    assert depths == [1, 4]


def test_a_policy_for_something_else_is_refused(ouro, folders, caplog):
    asked = questions(2)
    policy = certified(Policy("margin", 0.1), ouro.record(asked))
    assert len(ouro.predict(replace(asked, split="new"), policy=policy)) == 2
    assert len(ouro.predict(asked.questions, policy=policy, normalisation="characters")) == 2
    caplog.clear()
    assert len(ouro.predict(replace(asked, prompt={"shots": 0}), policy=policy)) == 2
    assert "Uncertified" in caplog.text and "prompt" in caplog.text
    for model, inputs, cause in [
        (ouro, replace(asked, normalisation="none"), "normalisation"),
        (open_model(folders["llama"]), asked, "model"),
    ]:
        with pytest.raises(InputError, match=f"calibrated for the {cause}"):
            model.predict(inputs, policy=policy)
        assert len(model.predict(inputs, policy=policy, force=True)) == 2


def test_bench_runs_the_policy(ouro):
    timing = ouro.bench(questions(3), policy=Policy.fixed(2), repeats=1)
    assert (timing.rows, timing.mean_depth, timing.loops) == (3, 2, 4)


def test_the_ceiling_counts_the_layers_before_an_uneven_exit(folders):
    timing = open_model(folders["llama"], exits=[3]).bench(questions(3), policy=Policy.fixed(1), repeats=1)
    in_layers = timing.loops * timing.loop_seconds
    assert timing.ceiling == pytest.approx(timing.full_seconds / (timing.fixed_seconds + in_layers * 3 / 4))


def test_a_long_prompt_loses_whole_shots_with_one_notice(folders, tmp_path, caplog):
    question = Question("Q: four?\nA:", (" yes", " no"), shots=SHOTS, header="Quiz\n")
    exactly = len(question.prompt(dropped_shots=1)) + len(" yes") - 1
    for context, dropped in [(exactly, 1), (exactly - 1, 2), (20, 3)]:
        caplog.clear()
        model = open_model(altered(folders["ouro"], tmp_path, config={"max_position_embeddings": context}))
        model.predict([question] * 2)
        expected = model.score(question.prompt(dropped_shots=dropped), question.choices)
        np.testing.assert_allclose(model.record([question]).logits[0], expected, atol=1e-4)
        assert caplog.text.count("lose their first shots") == 1


def test_a_huge_question_is_refused_without_being_tokenised(ouro, monkeypatch):
    monkeypatch.delattr(type(ouro._tokenizer), "encode")
    with pytest.raises(InputError, match="question big: is too long, even without shots"):
        ouro.predict([Question("x" * 10**7, (" a", " b"), shots=SHOTS, id="big")])


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ("text", "a list of questions"),
        (["text"], "must be a pair"),
        ([("a", "bc")], "must be a pair"),
        ([], "no questions"),
        ([("a", [" b"])], "at least 2 choices"),
        ([("a", [" b", ""])], "adds no token"),
        ([("a\ud800", [" b", " c"])], "not valid Unicode"),
        ([("a" * 600, [" b", " c"])], "too long"),
        ([("a", [" b"] * 40_000)], "give fewer"),
        ([Question("a", (" b", " c"), 2)], "has the answer 2"),
        ([Question("a", (" b", " c"), 1), Question("a", (" b", " c"))], "question 2 has no answer"),
    ],
)
def test_bad_questions(ouro, inputs, message):
    with pytest.raises(InputError, match=message):
        ouro.record(inputs)
