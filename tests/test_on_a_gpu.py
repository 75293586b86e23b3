"""Every command and every family of models, on the device that they choose when there is a GPU.

Each test runs on a pretend GPU, and on a real one where there is one.
"""

import json
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import tiny
from helpers.made_up import write_questions
from helpers.pretend_gpu import PretendGpu
from helpers.tiny_encoder import CONFIGS, FILLERS, WRAPPED, drawn, write_encoder, write_table
from helpers.tiny_lm import CONFIGS as LANGUAGE_MODELS
from helpers.tiny_lm import middling
from helpers.tiny_puzzles import KINDS, PUZZLES, write_solver
from safetensors.torch import load_model

import haltwise as hw
from haltwise.cli import COMMANDS
from haltwise.experiments import workers
from haltwise.experiments.sources import speedup
from haltwise.inference.generation import cache
from haltwise.utils.devices import WARM_UP_CALLS, Graphed
from haltwise.utils.imports import import_object

pytestmark = pytest.mark.slow

ROWS = drawn(160)
TEXTS = [text for text, _ in ROWS]
PROMPTS = ["Once upon a time", "A", "2 + 2 ="]
QUESTIONS = [(f"Q: {number}?", [" yes", " no", " a cat"][: 2 + number % 2]) for number in range(5)]
STEPS = WARM_UP_CALLS + 2  # so that a graph is replayed
BRIEFLY = {"train.steps": STEPS, "train.batch": 8, "train.warmup": 1, "train.compile": False}
BRIEFLY |= {"analysis.fit_gates": False}
OWN_MODEL = """
import torch
from torch import nn


class Own(nn.Module):
    loops = 3

    def __init__(self):
        super().__init__()
        self.embed, self.head, self.gate = nn.Linear(2, 8), nn.Linear(8, 2), nn.Linear(8, 1)
        self.rnn = nn.GRU(8, 8, batch_first=True)
        weights = list(self.rnn.parameters())  # become views of one buffer, as cuDNN makes them
        flat = nn.utils.parameters_to_vector(weights).detach()
        nn.utils.vector_to_parameters(flat, weights)

    def start(self, inputs):
        return self.embed(inputs), torch.zeros_like(inputs[..., 0], dtype=torch.bool)

    def step(self, state, loop):
        x, frozen = state
        return x.where(frozen[..., None], x + self.rnn(x)[0]), frozen

    def observe(self, state, fields):
        return {"logits": self.head(state[0]), "hidden": state[0], "gate_logits": self.gate(state[0])[..., 0]}

    def select(self, state, rows):
        return state[0][rows], state[1][rows]

    def freeze_positions(self, state, mask):
        return state[0], mask
"""


@pytest.fixture(params=["pretend", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request, tmp_path, monkeypatch, no_pages):
    """Gives what to call for the GPU to appear, so that a test can first make its files without it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(workers, "launch_locally", tiny.in_this_process)
    if request.param == "real":
        yield lambda: None
        return
    pretend = PretendGpu()
    yield pretend.__enter__
    pretend.__exit__()
    assert pretend.operations


def flags(settings):
    return [f"--set={key}={json.dumps(value)}" for key, value in settings.items()]


def assert_ran(*outcomes):
    for each in outcomes:
        assert each.code == 0, each.err


def assert_as_on_the_cpu(source, inputs, **options):
    """In float32 its record and its exits are the CPU's. In its default dtype it runs."""
    record = hw.load(source, device="cpu", **options).record(inputs)
    model = hw.load(source, dtype="float32", **options)
    np.testing.assert_allclose(model.record(inputs).logits, record.logits, atol=5e-3)
    name = "top1" if "top1" in record.readouts else record.readouts[0]
    values = np.unique(record.signal(name)[:, :-1])
    gap = np.diff(values).argmax()
    policy = hw.Policy(name, float(values[gap : gap + 2].mean()))
    expected = hw.load(source, device="cpu", **options).predict(inputs, policy=policy)
    assert model.predict(inputs, policy=policy, batch_size=3).depths.tolist() == expected.depths.tolist()
    assert hw.load(source, **options).bench(inputs, policy=policy, repeats=1).speedup > 0


def test_the_pretend_gpu_refuses_what_cuda_would():
    with PretendGpu() as pretend:
        there, here = torch.ones(2, device="cuda"), torch.ones(2)
        assert (there + 1).is_cuda and there.cpu().is_cpu and there[here.long()].is_cuda
        for error, wrong in [
            (RuntimeError, lambda: there + here),
            (RuntimeError, lambda: here[there.long()]),
            (TypeError, lambda: np.asarray(there)),
            (AssertionError, lambda: torch.nn.functional.scaled_dot_product_attention(*[there[None]] * 3)),
        ]:
            with pytest.raises(error):
                wrong()
        waits = Graphed(lambda x: x * x.sum().item(), there.device)
        with pytest.raises(AssertionError, match="CUDA graph"):
            for _ in range(STEPS):
                waits(there)
        assert pretend.replays == 1
    assert not torch.cuda.is_available() or torch.cuda.get_device_name() != "a pretend GPU"


def test_every_command_is_run_here():
    source = Path(__file__).read_text(encoding="utf-8")
    assert [name for name in COMMANDS if f'cli("{name}"' not in source] == []


def test_a_study_and_the_commands_that_follow_it(gpu, cli):
    Path("r.toml").write_text(
        tiny.RECIPE + '[[grid]]\nobjective.kind = ["fixed", "gate"]\n', encoding="utf-8"
    )
    run, policy = "out/fixed-uniform-seed0", "--policy=policy.json"
    records = f"{run}/validation.safetensors", f"{run}/test.safetensors"
    Path("inputs.txt").write_text("+ 1 2\n* + 1 2 2\n", encoding="utf-8")
    gpu()
    assert_ran(
        cli("study", "r.toml", "--dry-run", *flags(BRIEFLY)),
        cli("study", "r.toml", "--out", "out", *flags(BRIEFLY)),
        cli("record", run, "--out", "new.safetensors"),
        cli("compare", *records),
        cli("diagnose", *records),
        cli("calibrate", records[0], "--max-drop", 0.5, "--out", "policy.json"),
        cli("predict", run, "inputs.txt", policy),
        cli("bench", run, policy, "--repeats", 1),
        cli("report", "out"),
    )
    assert cli("audit", records[1], policy).code in (0, 1)
    assert hw.Trajectories.load(records[0]).origin.dtype == "bfloat16"


@pytest.mark.parametrize(
    ("family", "objective"),
    [
        ("transformer", {"kind": "act", "per_position": True}),
        *(("transformer", {"kind": kind}) for kind in ("oracle", "layerskip", "random", "depth")),
        *((family, {"kind": "last"}) for family in ("mod", "mor-expert", "mor-token")),
        ("loopformer", {"kind": "shortcut"}),
    ],
)
def test_a_method_for_positions(gpu, cli, registered_routers, family, objective):
    Path("r.toml").write_text(tiny.RECIPE, encoding="utf-8")
    settings = {"task.targets": "each", "task.validation_examples": 16, "task.test_examples": 16}
    settings |= {"model.name": family, "model.loops": 4, "analysis.positions": True}
    settings |= {f"objective.{key}": value for key, value in objective.items()}
    gpu()
    assert_ran(cli("study", "r.toml", "--out", "out", *flags(BRIEFLY | settings)))


@pytest.mark.parametrize("objective", [{"kind": "gate"}, {"sampling": 0.5}, {"per_position": True}])
def test_a_text_model_trains(gpu, cli, objective):
    Path("texts.jsonl").write_text("".join(json.dumps(text) + "\n" for text in TEXTS), encoding="utf-8")
    sizes = {"task.path": "texts.jsonl", "task.held_out_texts": 3, "task.vocabulary": 280, "model.loops": 3}
    sizes |= {"model.width": 16, "model.heads": 2, "model.block": 16}
    sizes |= {f"objective.{key}": value for key, value in objective.items()}
    gpu()
    assert_ran(cli("train", "text", "--out", "run", *flags(BRIEFLY | sizes)))


@pytest.mark.parametrize("family", LANGUAGE_MODELS)
def test_a_language_model(gpu, folders, family):
    cpu = hw.load(folders[family], device="cpu")
    policy, options = middling(cpu, "entropy"), {"max_new_tokens": 5, "stop_tokens": (), "batch_size": 2}
    gpu()
    assert_as_on_the_cpu(folders[family], QUESTIONS)
    exact, usual = hw.load(folders[family], dtype="float32"), hw.load(folders[family])
    for mode in ({"policy": policy}, {"policy": policy, "lossless": True}, {"temperature": 1, "top_p": 0.9}):
        found, expected = (each.generate(PROMPTS, **options, **mode) for each in (exact, cpu))
        assert [each.text for each in found] == [each.text for each in expected]
    cost = usual.measure_exits(["The cat sat on the mat."], policy=policy, max_new_tokens=3)
    assert np.isfinite(cost.real_perplexity)


def test_the_commands_for_language_models(gpu, cli, folders):
    llama, brief = folders["llama"], ("--max-new-tokens", 2)
    Path("prompts.txt").write_text("\n".join(TEXTS[:24]), encoding="utf-8")
    Path("texts.jsonl").write_text("".join(json.dumps(text) + "\n" for text in TEXTS), encoding="utf-8")
    lenses = {"model.block": 16, "task.held_out_texts": 3, "model.exits": [1, 3]}
    questions = write_questions(Path("questions.csv"))
    gpu()
    loosely = "--max-difference", 0.9, "--readout", "top1"
    assert_ran(
        cli("evaluate", llama, "--task", questions, "--limit", 6, "--out", "evaluation"),
        cli(
            "finetune", llama, "--task", "texts.jsonl", "--heads-only", "--out=run", *flags(BRIEFLY | lenses)
        ),
        cli("calibrate-generation", "run", "--file", "prompts.txt", *brief, *loosely, "--out", "policy.json"),
        cli("generate", "run", "--prompt", "A", "--policy", "policy.json", *brief),
    )


def test_one_cache_is_freed_before_the_next_is_made(gpu, folders, monkeypatch):
    caches, make = [], cache.Cache.__init__

    def watched(self, *arguments):
        assert all(each() is None for each in caches)
        make(self, *arguments)
        caches.append(weakref.ref(self.kv))

    monkeypatch.setattr(cache.Cache, "__init__", watched)
    monkeypatch.setattr(cache, "free_memory", lambda device: 2**17)
    gpu()
    hw.load(folders["ouro"]).generate([np.full(40, 5), np.full(5, 6)], max_new_tokens=2)
    assert len(caches) == 2


@pytest.mark.parametrize("family", [*CONFIGS, *WRAPPED])
def test_an_encoder(gpu, family):
    write_encoder(Path("model"), family)
    gpu()
    assert_as_on_the_cpu("model", TEXTS[:8])


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("albert", []),
        ("bert", ["--set=objective.kind=gate"]),
        ("bert", ["--heads-only"]),
        ("mpnet", ["--set=objective.kind=distil"]),
    ],
)
def test_fine_tuning_and_its_export(gpu, cli, family, options):
    write_encoder(Path("model"), family, id2label=dict(enumerate(["fruit", "pet", "tool"])))
    write_table(Path("train.csv"), ROWS)
    gpu()
    assert_ran(cli("finetune", "model", "--task", "train.csv", "--out", "run", *options, *flags(BRIEFLY)))
    answers = hw.pipeline("run")(TEXTS[:2])
    assert [each["label"] for each in answers] == hw.load("run").predict(TEXTS[:2]).answers.tolist()
    if family == "albert":
        assert_ran(cli("export", "run", "--out", "onnx"))


@pytest.mark.parametrize("task", ["classes", "reranking", "zero-shot", "tagging", "multi-label"])
def test_speedup(gpu, cli, monkeypatch, task):
    monkeypatch.setattr(speedup, "HEADS", speedup.HEADS | {"steps": STEPS})
    monkeypatch.setattr(speedup, "ENOUGH_TO_TRAIN", 0)
    if task != "classes":
        monkeypatch.setattr(speedup, "usual_rivals", lambda *_: {})
    labels = {"reranking": ["score"], "zero-shot": ["contradiction", "entailment"], "tagging": ["O", "B-pet"]}
    config = {"id2label": dict(enumerate(labels.get(task, FILLERS))), "num_hidden_layers": 2}
    config |= {"problem_type": "multi_label_classification"} if task == "multi-label" else {}
    head = "AutoModelForTokenClassification" if task == "tagging" else "AutoModelForSequenceClassification"
    write_encoder(Path("model"), "bert", head, **config)
    rows = [
        {"query": text, "documents": TEXTS[:3]} if task == "reranking" else {"text": text} for text in TEXTS
    ]
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    options = {"reranking": ["--top-k", 1], "zero-shot": ["--candidate-labels", "cat", "saw"]}.get(task, [])
    gpu()
    assert_ran(cli("speedup", "model", "--task", "rows.jsonl", "--out", "fast", "--max-drop", 0.4, *options))
    assert_ran(cli("predict", "fast/run", "rows.jsonl", "--policy", "fast/run/policy.json", *options))


@pytest.mark.parametrize("kind", KINDS)
def test_a_puzzle_solver(gpu, kind):
    write_solver(Path("model"), kind)
    gpu()
    assert_as_on_the_cpu("model", PUZZLES[:6])


@pytest.fixture
def own(gpu):
    """The user's file and data, whose inputs are floats on the CPU."""
    Path("own.py").write_text(OWN_MODEL, encoding="utf-8")
    inputs = np.random.default_rng(0).normal(size=(60, 3, 2))
    np.savez("data.npz", inputs=inputs, labels=(labels := (inputs[..., 0] > 0) * 1))
    return torch.tensor(inputs, dtype=torch.float32), labels


@pytest.mark.parametrize("objective", ['kind = "detached"', 'kind = "act", per_position = true'])
def test_a_study_of_the_users_model_certifies_the_weights_that_it_keeps(gpu, own, cli, objective):
    tables = 'model = { name = "own", source = "own.py:Own" }\ntask = { name = "arrays", path = "data.npz" }'
    Path("r.toml").write_text(f"{tables}\nobjective = {{ {objective} }}", encoding="utf-8")
    gpu()
    assert_ran(cli("train", "r.toml", "--out", "run", *flags(BRIEFLY)))
    assert hw.Trajectories.load("run/test.safetensors").origin.dtype == "float32"
    module = import_object("own.py:Own", "model")()
    for weight in module.parameters():
        weight.data = torch.zeros_like(weight)
    load_model(module, "run/model/weights.safetensors")
    assert all(weight.any() for weight in module.parameters())


@pytest.mark.parametrize("dtype", ["auto", "bfloat16"])
def test_the_users_model_is_evaluated(gpu, own, cli, dtype):
    gpu()
    where = "--device", "cuda", "--dtype", dtype
    assert_ran(cli("evaluate", "own.py:Own", "--task", "data.npz", "--out", "run", *where))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_users_model_takes_tensors_from_either_device(gpu, own, device):
    gpu()
    module, inputs, labels = import_object("own.py:Own", "model")().cuda(), own[0].to(device), own[1]
    for _ in range(2):  # the second loads what the first saved
        hw.train(module, inputs, torch.tensor(labels, device=device), steps=2, per_position=True, out="run")
    assert "passed" in hw.check_adapter(module, inputs)
    model = hw.Model(module)
    record = model.record(inputs, labels=torch.tensor(labels, device=device))
    policy = hw.Policy("top1", float(np.median(record.signal("top1")[:, 0])) + 1e-4)
    assert (
        model.predict(inputs, policy=policy, batch_size=8).depths.tolist() == policy.depths(record).tolist()
    )
    policy = hw.calibrate_positions(model, inputs, labels, max_drop=0.5)
    assert model.predict(inputs, policy=policy).position_depths.shape == (60, 3)
