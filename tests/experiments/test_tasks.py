"""Rerankers, zero-shot classification, taggers and multi-label classifiers, from a checkpoint to a call."""

import json
import random
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers.exported import assert_alike, their_pipeline
from helpers.tiny_encoder import FILLERS, TOPICS, drawn, oracle, write_encoder, write_table

import haltwise as hw
from haltwise.core.contest import Contest
from haltwise.experiments.sources import speedup
from haltwise.inference.inputs.candidates import final_scores
from haltwise.tasks.base import Dataset

pytestmark = pytest.mark.slow

TEXTS = [text for text, _ in drawn(500, seed=3)]
QUERIES = [(text, random.Random(n).sample(TEXTS, 5 + n % 9)) for n, text in enumerate(TEXTS)]
LABELS = ["apple", "cat", "saw", "red", "old"]
TAGS = ["O", "B-pet", "I-pet", "B-tool", "I-tool"]
CLASSIFIER = "AutoModelForSequenceClassification"
MODELS = {
    "reranking": (CLASSIFIER, {"id2label": {0: "LABEL_0"}}),
    "zero-shot": (CLASSIFIER, {"id2label": dict(enumerate(["contradiction", "entailment", "neutral"]))}),
    "tagging": ("AutoModelForTokenClassification", {"id2label": dict(enumerate(TAGS))}),
    "multi-label": (
        CLASSIFIER,
        {"problem_type": "multi_label_classification", "id2label": dict(enumerate(FILLERS))},
    ),
}
OPTIONS = {
    "reranking": {"top_k": 2},
    "zero-shot": {"candidate_labels": LABELS, "hypothesis_template": "a {}"},
}
SPREADS = {"reranking": 0.12, "zero-shot": 0.12}  # with which early layers tell something of the last
FAMILIES = ["bert", "mpnet"]


def write_model(folder, task, family="bert", spread=0.3):
    head, changes = MODELS[task]
    ids = {"label2id": {name: n for n, name in changes["id2label"].items()}} if "id2label" in changes else {}
    return write_encoder(folder, family, head, spread, num_hidden_layers=3, **changes, **ids)


def inputs_of(task, rows):
    return QUERIES[rows] if task == "reranking" else TEXTS[rows]


@pytest.fixture(scope="module", autouse=True)
def quickly():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(speedup, "HEADS", speedup.HEADS | {"steps": 60, "head_lr": 0.02})
        patch.setattr(speedup, "ENOUGH_TO_TRAIN", 0)
        patch.setattr(speedup, "usual_rivals", lambda *_: {})
        patch.setattr(speedup.Speedup, "_seconds", lambda *_: {"int8": 1.0, "float32": 3.0})
        yield


@pytest.fixture(scope="module")
def sped_up(tmp_path_factory, quickly):
    """Gives each task's folder, with its `model` and the export `fast`."""
    folders = {}

    def folder_of(task):
        if task not in folders:
            folder = folders[task] = tmp_path_factory.mktemp(task)
            write_model(folder / "model", task, spread=SPREADS.get(task, 0.3))
            rows = inputs_of(task, slice(400))
            if task == "reranking":
                rows = [{"query": q, "documents": d, "relevance": [*map(len, d)]} for q, d in rows]
            options = OPTIONS.get(task, {})
            hw.speedup(
                folder / "model",
                rows,
                out=folder / "fast",
                max_drop=0.12,
                **options,
            )
        return folders[task]

    return folder_of


@pytest.mark.parametrize("task", MODELS)
def test_the_live_run_is_what_the_record_predicts(task, sped_up, monkeypatch):
    folder, inputs = sped_up(task), inputs_of(task, slice(400, None))
    policy = hw.Policy.load(folder / "fast/policy.json")
    assert policy.certificate.certified and policy.certificate.task_loss and policy.certificate.depth < 3
    assert (
        hw.audit(
            folder / "fast",
            [{"query": q, "documents": d} for q, d in inputs] if task == "reranking" else inputs,
        ).verdict
        != "broken"
    )
    for model in (hw.load(folder / "fast"), hw.load(folder / "fast/run", device="cpu")):
        record, runner = model.record(inputs), model._runner
        batches = runner.inputs.batches(runner.inputs.from_program(Dataset(inputs=inputs), None, None))
        live = runner.backend.run(batches, runner.resolve(policy, force=True))
        assert (
            live.depths.tolist() == policy.depths(record, force=True).tolist() and len(set(live.depths)) > 1
        )
        expected = runner.inputs.own_logits(record.logits[range(len(record)), live.depths - 1])
        counted = ... if live.mask is None else live.mask
        np.testing.assert_allclose(
            runner.inputs.own_logits(live.logits)[counted], expected[counted], atol=2e-2
        )
    assert policy.readout in hw.Trajectories.load(folder / "fast/run/int8/validation.safetensors").readouts
    assert (folder / "fast/report.html").is_file()
    monkeypatch.chdir(folder / "fast")
    exec(re.search(r"```python\n(.*?)```", Path("README.md").read_text(encoding="utf-8"), re.S)[1], {})


@pytest.mark.parametrize("task", MODELS)
def test_a_record_does_not_depend_on_its_batches(task, sped_up):
    inputs = inputs_of(task, slice(30))
    for name in ("fast", "fast/run"):
        model = hw.load(sped_up(task) / name)
        whole, parts = model.record(inputs), model.record(inputs, batch_size=4)
        counted = ... if whole.mask is None else whole.mask
        assert np.array_equal(whole.mask, parts.mask)
        np.testing.assert_allclose(whole.logits[:, -1][counted], parts.logits[:, -1][counted], atol=2e-2)


@pytest.mark.parametrize("task", MODELS)
def test_the_commands_take_each_task(task, sped_up, cli, write, no_pages, tmp_path):
    folder, rows = sped_up(task), inputs_of(task, slice(120))
    if task == "reranking":
        file = write_table(
            tmp_path / "t.csv", [(q, each) for q, d in rows for each in d], ("query", "document")
        )
    else:
        file = write("t.txt", "\n".join(rows))
    answers = cli("predict", folder / "fast", file, "--show-confidence", "--json").json
    assert len(answers) == 120 and all(1 <= row["depth"] <= 3 for row in answers)
    form = {
        "reranking": r"\d+ \d+",
        "zero-shot": "|".join(LABELS),
        "tagging": r"([\w ]+ \((pet|tool)\)(; )?)*",
    }
    assert all(
        re.fullmatch(form.get(task, rf"(({'|'.join(FILLERS)})\|?)*"), row["answer"]) for row in answers
    )
    assert cli("bench", folder / "fast", "--task", file, "--repeats", 1).code == 0
    flags = {"reranking": ["--top-k", 2], "zero-shot": ["--candidate-labels", *LABELS]}.get(task, [])
    out = "--out", tmp_path / "evaluation"
    summary = cli(
        "evaluate", folder / "model", "--task", file, *out, "--max-drop", 0.4, *flags, "--json"
    ).json
    assert summary["policy"]["calibration"]["task_loss"]
    policy = "--policy", tmp_path / "evaluation/policy.json"
    assert len(cli("predict", folder / "model", file, *policy, "--json").json) == 120  # with its options
    made = cli("export", folder / "model", *policy, "--out", tmp_path / "onnx", "--json").json
    assert made["certified"] == summary["policy"]["calibration"]["certified"]


def at_full_depth(task, family, folder):
    theirs = write_model(folder / "model", task, family)
    model = hw.load(folder / "model", device="cpu", **OPTIONS.get(task, {}))
    hw.export(model, out=folder / "out", policy=hw.Policy.fixed(3))
    return theirs, hw.pipeline(folder / "out")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_taggers_pipeline_is_transformers(family, tmp_path):
    _, ours = at_full_depth("tagging", family, tmp_path)
    theirs = their_pipeline("token-classification", tmp_path / "model")
    texts = [*TEXTS[:12], "the cats, Zebra!  dog", "old"]
    for strategy in ("none", "simple", "first", "max", "average"):
        assert_alike(ours(texts, aggregation_strategy=strategy), theirs(texts, aggregation_strategy=strategy))
    assert_alike(ours(texts[0], ignore_labels=[]), theirs(texts[0], ignore_labels=[]))
    assert ours("") == ours([]) == [] and len(ours("cat " * 500, ignore_labels=[])) == 62 - 2 * (
        family == "mpnet"
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_a_multi_label_pipeline_is_transformers(family, tmp_path):
    _, ours = at_full_depth("multi-label", family, tmp_path)
    theirs = their_pipeline("text-classification", tmp_path / "model")
    for options in ({}, {"top_k": None}):
        assert_alike(ours(TEXTS[:9], **options), theirs(TEXTS[:9], **options))
    named = [[each["label"] for each in row if each["score"] > 0.5] for row in theirs(TEXTS[:9], top_k=None)]
    assert [*map(sorted, hw.load(tmp_path / "out").predict(TEXTS[:9]).answers)] == [*map(sorted, named)]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_zero_shot_pipeline_is_transformers(family, tmp_path):
    _, ours = at_full_depth("zero-shot", family, tmp_path)
    theirs = their_pipeline("zero-shot-classification", tmp_path / "model")
    assert_alike(ours(TEXTS[:5]), theirs(TEXTS[:5], LABELS, hypothesis_template="a {}"))
    other = {"candidate_labels": "dog, plum", "hypothesis_template": "my {} is here"}
    assert_alike(ours(TEXTS[0], **other), theirs(TEXTS[0], **other))


@pytest.mark.parametrize("family", FAMILIES)
def test_rank_is_the_models_own_order(family, tmp_path):
    theirs, ours = at_full_depth("reranking", family, tmp_path)
    query, documents = QUERIES[8]
    scores = torch.cat([oracle(theirs, (query, each)).logits[0] for each in documents]).sigmoid()
    expected = [{"corpus_id": int(at), "score": float(scores[at])} for at in scores.argsort(descending=True)]
    assert_alike(ours.rank(query, documents), expected)
    assert ours.rank(query, documents, 1, True)[0]["text"] == documents[expected[0]["corpus_id"]]
    np.testing.assert_allclose(ours.predict([(query, each) for each in documents]), scores, atol=1e-4)
    called = ours({"text": query, "text_pair": documents[0]})
    assert_alike(called, {"label": "LABEL_0", "score": float(scores[0])})


def test_rank_is_sentence_transformers(tmp_path):
    from sentence_transformers import CrossEncoder

    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    hw.export(name, out=tmp_path, policy=hw.Policy.fixed(6))
    ours, theirs = hw.pipeline(tmp_path), CrossEncoder(name, device="cpu")
    documents = ["Paris is in France.", "", "Berlin has 3.5 million people.", "A long text. " * 400]
    for options in ({}, {"top_k": 2, "return_documents": True}):
        query = "How many people live in Berlin?"
        assert_alike(ours.rank(query, documents, **options), theirs.rank(query, documents, **options))


def test_stopped_documents_rank_below_and_queries_do_not_meet(sped_up):
    folder = sped_up("reranking")
    model, fast = hw.load(folder / "fast"), hw.pipeline(folder / "fast")
    together = model.predict(QUERIES[400:440])
    for row, (query, documents) in enumerate(QUERIES[400:440]):
        order = [each["corpus_id"] for each in fast.rank(query, documents)]
        assert order[:2] == together.answers[row].tolist()
        depths = fast.policy.depths(model.record([(query, documents)]))[order]
        assert (np.diff(depths) <= 0).all() and depths[1] == 3
        in_full = np.argsort(-fast.predict([(query, each) for each in documents]))
        assert [each["corpus_id"] for each in fast.rank(query, documents, top_k=4)] == in_full[:4].tolist()
    summary = json.loads((folder / "fast/summary.json").read_bytes())
    assert "Its nDCG@2 is" in summary["finding"] and "top documents" in summary["finding"]


def test_empty_short_repeated_and_long_lists(sped_up, tmp_path):
    folder = sped_up("reranking")
    fast = hw.pipeline(folder / "fast")
    assert fast.rank("a cat", []) == [] and [each["corpus_id"] for each in fast.rank("a cat", ["saw"])] == [0]
    twins = fast.rank("a cat", ["my saw"] * 5)
    assert [each["corpus_id"] for each in twins] == [0, 1, 2, 3, 4] and twins[0]["score"] == twins[4]["score"]
    many = ["dog " * 100_000, "", *TEXTS]
    run = hw.pipeline(folder / "fast/run", device="cpu")
    expected = [
        oracle(write_model(tmp_path, "reranking", spread=0.12), ("a cat", TEXTS[-1])).logits.sigmoid().item()
    ]
    np.testing.assert_allclose(run.predict([("a cat", each) for each in many])[-1:], expected, atol=1e-4)
    assert len(fast.rank("a cat", many)) == 502
    found = hw.load(folder / "fast").predict([("a", []), ("a", ["cat"]), QUERIES[0]])
    assert found.answers[:2].tolist() == [[-1, -1], [0, -1]]
    with pytest.raises(hw.InputError, match="a list of its documents"):
        fast.rank("a cat", "one text")
    with pytest.raises(hw.InputError, match="can stop only on halt"):
        hw.load(folder / "model").predict(QUERIES[:1], policy=hw.Policy("top1", 0.5))


def test_a_contest_by_hand():
    contest, seen = Contest(torch.nn.Identity(), 1), {}
    gaps = []
    for loop, scores in enumerate([[3.0, 2.5, 1.0], [0.0, 2.0, 9.0]], 1):
        seen = contest.revise({"logits": torch.tensor(scores)[:, None]}, seen, loop)
        gaps.append(seen["gate_logits"].clamp(min=0).tolist())
    # The third is no contender after loop 1, so it does not raise the bar, though it is now the best.
    assert gaps == [[0, 0, 2], [2, 0, 0]] and seen["logits"].argmax(1).tolist() == [1, 1, 0]
    logits = np.array([[50.0, 52], [-4, 0], [0, 0], [7, 10]], np.float32)
    assert final_scores(logits, np.array([1, 3, 3, 2])).tolist() == [-9, -4, 0, -7]


def test_options_that_do_not_fit_the_model(tmp_path):
    write_encoder(tmp_path / "plain")
    write_model(tmp_path / "reranker", "reranking")
    refusals = {
        "the class entailment": ("plain", {"candidate_labels": LABELS}),
        "--top-k does not apply": ("plain", {"top_k": 3}),
        "at least two labels": ("plain", {"candidate_labels": ["a", "a"]}),
        "where the label goes": ("plain", {"candidate_labels": LABELS, "hypothesis_template": "{0.x}"}),
        "needs the columns query and document": ("reranker", {}),
    }
    for message, (model, options) in refusals.items():
        with pytest.raises(hw.InputError, match=message):
            hw.speedup(tmp_path / model, TEXTS, out=tmp_path / "out", **options)


def sentences(count):
    """Words, with a tag for each, and the topics that they have."""
    rng, rows = random.Random(0), []
    for _ in range(count):
        topics = rng.sample(list(TOPICS), rng.randint(0, 2))
        tagged = [(word, "O") for word in rng.choices(FILLERS, k=rng.randint(3, 6))]
        tagged += [(rng.choice(TOPICS[topic]), f"B-{topic}") for topic in topics]
        rng.shuffle(tagged)
        rows.append((*map(list, zip(*tagged, strict=True)), topics))
    return rows


LEARN = {"train.steps": 120, "train.lr": 0.01, "train.head_lr": 0.02, "analysis.fit_gates": False}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_tagger_is_fine_tuned(family, tmp_path, write, no_pages):
    write_encoder(tmp_path / "base", family, "AutoModel", spread=0.1, num_hidden_layers=3)
    table = write("t.jsonl", [{"tokens": words, "ner_tags": tags} for words, tags, _ in sentences(900)])
    summary = hw.finetune(tmp_path / "base", table, out=tmp_path / "run", max_drop=0.1, overrides=LEARN)
    assert (
        summary.policy.test.accuracy > 0.9 and summary.policy.test.depth < 2 and "entities" in summary.finding
    )
    for made in (hw.pipeline(tmp_path / "run"), their_pipeline("ner", tmp_path / "run/model")):
        found = made("my old cat is a big saw", aggregation_strategy="simple")
        assert [(each["word"], each["entity_group"]) for each in found] == [("cat", "pet"), ("saw", "tool")]
    assert hw.export(tmp_path / "run", out=tmp_path / "int8", int8=True).certified


def test_a_multi_label_classifier_is_fine_tuned(tmp_path, cli, no_pages):
    write_encoder(tmp_path / "base", "bert", "AutoModel", spread=0.1, num_hidden_layers=3)
    table = write_table(
        tmp_path / "t.csv", [(" ".join(words), "|".join(has)) for words, _, has in sentences(900)]
    )
    run = tmp_path / "run"
    summary = hw.finetune(
        tmp_path / "base", table, out=run, max_drop=0.1, overrides=LEARN | {"task.token_dropout": 0}
    )
    assert summary.policy.test.accuracy > 0.9 and summary.policy.calibration.loss == "label F1"
    assert hw.load(run).predict(["my cat is a big saw", "the old red"]).answers.tolist() == [
        ["pet", "tool"],
        [],
    ]
    assert their_pipeline("text-classification", run / "model")("my old cat is here")[0]["label"] == "pet"
    assert np.mean([row["correct"] for row in cli("predict", run, table, "--json").json]) > 0.9
    assert hw.export(run, out=tmp_path / "int8", int8=True).certified
