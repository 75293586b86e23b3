"""Ways to give an ordinarily fine-tuned model early exits, compared on validation rows. No test row is read.

    python benchmarks/leads.py RUN/ordinary [OTHER_RUN...]

Heads of each kind are trained on the frozen model. The other runs must have the same validation rows. Every
policy is certified against the ordinary model, and its figures are means over ten splits of those rows.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn

import haltwise as hw
from haltwise.experiments.folder import RunFolder
from haltwise.experiments.settings import RunOptions
from haltwise.experiments.sources.cached_exits import CachedExits
from haltwise.experiments.sources.finetuning import Finetuning, drop_tokens
from haltwise.experiments.sources.trained import stored_settings
from haltwise.models.encoder.checkpoint import read_encoder

SPLITS, STEPS, BATCH = 10, 1000, 160


def fitted(inputs: Tensor, targets: Tensor, hidden: int = 0) -> nn.Module:
    """A head on inputs [N, D], for target probabilities [N, C]."""
    torch.manual_seed(0)
    width, classes = inputs.shape[1], targets.shape[1]
    layers = [nn.Linear(width, hidden), nn.GELU()] if hidden else []
    head = nn.Sequential(*layers, nn.Linear(hidden or width, classes))
    optimiser = torch.optim.AdamW(head.parameters(), 5e-3, weight_decay=0.01, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, STEPS)
    for rows in torch.randint(len(inputs), (STEPS, BATCH)):
        optimiser.zero_grad()
        F.cross_entropy(head(inputs[rows]), targets[rows]).backward()
        optimiser.step()
        schedule.step()
    return head.requires_grad_(False)


def frozen_leads(run: Path, validation: hw.Trajectories, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    """Each lead's name, and its validation logits [N, T - 1, C]."""
    source = Finetuning(stored_settings(RunFolder(run)), run, RunOptions())
    checkpoint, data = read_encoder(run / "model"), source.splits["train"]
    tokens = checkpoint.tokenizer.encode(data.inputs)[0]
    rng, special = np.random.default_rng(0), checkpoint.tokenizer.special_ids
    perturbed = [drop_tokens(0.2, special, each, rng) for each in tokens]
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        clean, noisy = (CachedExits(checkpoint.network, each) for each in (tokens, perturbed))
    both = torch.cat([clean.hidden, noisy.hidden])
    taught = torch.cat([clean.last_logits, noisy.last_logits]).softmax(-1)
    labels = 0.9 * F.one_hot(torch.from_numpy(data.labels.numbers), taught.shape[1]) + 0.1 / taught.shape[1]
    held_out = torch.from_numpy(validation.hidden.copy())

    def heads(states: Tensor, targets: Tensor, hidden: int = 0, *, earlier: bool = False) -> Tensor:
        reads = [slice(0 if earlier else depth, depth + 1) for depth in range(validation.loops - 1)]
        trained = [fitted(states[:, each].flatten(1), targets, hidden) for each in reads]
        logits = [head(held_out[:, each].flatten(1)) for head, each in zip(trained, reads, strict=True)]
        return torch.stack(logits, 1)

    yield "Linear heads, on the labels", (plain := heads(clean.hidden, labels))
    yield "And a temperature for each exit", plain / temperatures(plain, validation.labels)[:, None]
    yield "Linear heads, distilled on perturbed texts too", heads(both, taught)
    yield "Heads that also read the earlier layers", heads(clean.hidden, labels, earlier=True)
    yield "Heads with a hidden layer", heads(clean.hidden, labels, 384)
    yield "And distilled on perturbed texts too", heads(both, taught, 384)


def temperatures(logits: Tensor, labels: np.ndarray) -> Tensor:
    """[T]. They are fitted on the rows that judge them, which can only flatter this lead."""
    tried, targets = torch.logspace(-0.7, 0.5, 25), torch.from_numpy(labels.copy())
    losses = [[F.cross_entropy(each / t, targets) for t in tried] for each in logits.unbind(1)]
    return tried[torch.tensor(losses).argmin(1)]


def show(name: str, record: hw.Trajectories, against: hw.Trajectories | str) -> None:
    """A policy that is not certified counts as the ordinary model at its full depth."""
    reference = record if against == "last" else against
    found = []
    for seed in range(SPLITS):
        policy = hw.calibrate(record, against=against, seed=seed)
        depths = policy.depths(record)
        own = record.correct[np.arange(len(record)), depths - 1].mean(), depths.mean(), 1
        found.append(
            own if policy.calibration["certified"] else (reference.correct[:, -1].mean(), reference.loops, 0)
        )
    accuracy, depth, certified = np.mean(found, 0)
    first, last = record.correct.mean(0)[[0, -1]]
    print(
        f"| {name} | {first:.1%} | {last:.1%} | {certified:.0%} | {accuracy:.1%} | {depth:.2f} |", flush=True
    )


def main(
    ordinary: Path, others: tuple[Path, ...] = (), /, *, bfloat16: bool = False, heads: bool = True
) -> None:
    reference = hw.Trajectories.load(ordinary / "validation.safetensors")
    print(
        "| Lead | First depth | Full depth | Certified | Under the policy | Mean depth |\n" + "|---" * 6 + "|"
    )
    dtype = torch.bfloat16 if bfloat16 else torch.float32
    for name, early in frozen_leads(ordinary, reference, dtype) if heads else ():
        logits = np.concatenate([early, reference.logits[:, -1:]], 1)
        show(
            name,
            hw.Trajectories.from_arrays(logits, labels=reference.labels, groups=reference.groups),
            "last",
        )
    for run in others:
        show(run.name, hw.Trajectories.load(run / "validation.safetensors"), reference)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
