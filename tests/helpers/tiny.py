"""Tiny looped Transformers and recipes, and the naive twin of the network."""

import json
import math

import torch
import torch.nn.functional as F

from haltwise.experiments.workers import work
from haltwise.inference.inputs.sequences import TaskMetadata
from haltwise.models import checkpoint
from haltwise.models.registry import Transformer
from haltwise.tasks.mano import Mano

TASK = Mano(modulus=5, difficulty=(1, 5), targets="all", validation_examples=150, test_examples=150)

SHAPES = {
    "paper": {"layers": 2},
    "small": {"layers": 1, "mlp": "swiglu", "positions": "rope", "bias": False, "tied": False}
    | {"inject": True, "norm_between": True},
}

RECIPE = """
[task]
name = "mano"
modulus = 3
difficulty = [1, 2]
targets = "all"
validation_examples = 200
test_examples = 200

[model]
loops = 3
layers = 1
width = 16
heads = 2

[train]
steps = 12
batch = 16
warmup = 2
lr = 0.01
log_every = 4

[analysis]
fit_gates = false
"""


def network(shape="small", *, gate="linear", task=TASK, **changes):
    """Its weights are large and its biases random, so that every part matters and the loops differ."""
    sizes = {"loops": 5, "width": 16, "heads": 2, "embedding_std": 0.5, "weight_std": 0.4}
    alphabet = task.vocabulary()
    torch.manual_seed(0)
    settings = Transformer(**sizes | SHAPES[shape] | changes)
    made = settings.build(vocabulary=len(alphabet.symbols), classes=alphabet.classes, gate=gate)
    for vector in (parameter for parameter in made.parameters() if parameter.ndim == 1):
        vector.data += 0.1 * torch.randn_like(vector)
    return made


def saved(folder, shape="small", *, task=TASK, gate="linear", **changes):
    about = TaskMetadata(task=task, alphabet=task.vocabulary(), seed=0)
    made, sizes = network(shape, task=task, gate=gate, **changes), {"vocabulary": len(about.alphabet.symbols)}
    architecture = checkpoint.Architecture(model=made.settings, classes=made.classes, gate=gate, **sizes)
    checkpoint.save(made, architecture, about.model_dump(), folder)
    return folder


def in_this_process(specs, device, workers, tick):
    """Stands in for `launch_locally`, which spends seconds on starting each worker."""
    for spec in specs:
        work(json.loads(json.dumps(spec)))
        tick()


def naive_hidden(model, tokens):
    """One sequence's hidden states [L, T, D], a head at a time, from the equations."""
    settings, length = model.settings, len(tokens)
    size = settings.width // settings.heads

    def rope(x):
        if settings.positions != "rope":
            return x
        turned = []
        for pair in range(size // 2):
            angle = torch.arange(length) * settings.rope_base ** (-2 * pair / size)
            a, b = x[:, 2 * pair], x[:, 2 * pair + 1]
            turned += [a * angle.cos() - b * angle.sin(), a * angle.sin() + b * angle.cos()]
        return torch.stack(turned, 1)

    embedded = model.embedding.weight[torch.as_tensor(tokens).long()]
    if settings.positions == "learned":
        embedded = embedded + model.position.weight[:length]
    x, states = embedded, []
    for loop in range(settings.loops):
        if loop and settings.inject:
            x = x + embedded
        for layer in model.layers:
            heads = []
            qs, ks, vs = (part.split(size, 1) for part in layer.qkv(layer.attention_norm(x)).chunk(3, 1))
            for q, k, v in zip(qs, ks, vs, strict=True):
                scores = rope(q) @ rope(k).T / math.sqrt(size)
                heads.append(
                    scores.masked_fill(torch.ones(length, length).triu(1) > 0, -math.inf).softmax(1) @ v
                )
            x = x + layer.out(torch.cat(heads, 1))
            u = layer.mlp_norm(x)
            x = x + layer.down(
                F.gelu(layer.up(u)) if settings.mlp == "gelu" else F.silu(layer.valve(u)) * layer.up(u)
            )
        states.append(model.norm(x))
        x = states[-1] if settings.norm_between else x
    return torch.stack(states, 1)
