import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import tiny
from hypothesis import given
from hypothesis import strategies as st

from haltwise.tasks.parity import Parity
from haltwise.tasks.sequence import NO_TARGET
from haltwise.training.batching import PackedBatches, first_fit
from haltwise.training.loss_modules import LossModule
from haltwise.training.objectives import OBJECTIVES
from haltwise.training.optimisers import Muon, TrainSettings, schedule
from haltwise.training.trainer import Step

STREAM = tiny.TASK.stream(12, 0)
PRIOR = [0.3, 0.21, 0.147, 0.1029, 0.2401]


def objective(shape="small", *, kind="fixed", gate="linear", **changes):
    settings = OBJECTIVES[kind](gate=gate, prior=0.3)
    return LossModule(tiny.network(shape, gate=settings.gate_kind, **changes), settings, 5)


def gradients(loss, module):
    named = dict(module.named_parameters())
    return dict(zip(named, torch.autograd.grad(loss, list(named.values())), strict=True))


def naive_loss(network, examples, kind):
    """One example, one target and one loop at a time."""
    losses = []
    for tokens, length, targets in zip(examples.tokens, examples.lengths, examples.targets, strict=True):
        for hidden, target in zip(tiny.naive_hidden(network, tokens[:length]), targets, strict=False):
            if target == NO_TARGET:
                continue
            total, running = 0, torch.tensor(1.0)
            for loop, prior in enumerate(PRIOR):
                loss = -F.log_softmax(network.head(hidden[loop]), 0)[target]
                if kind == "fixed":
                    total += prior * loss
                else:
                    q = running * (network.gate(hidden[loop]).sigmoid() if loop < 4 else 1)
                    total, running = total + q * loss + 0.1 * q * (q / prior).log(), running - q
            losses.append(total)
    return torch.stack(losses).mean()


@pytest.mark.parametrize(
    ("shape", "kind", "gate", "gpu"),
    [("paper", "fixed", "linear", False), ("small", "gate", "linear", False), ("paper", "gate", "mlp", True)],
)
def test_packed_training_has_the_naive_loss_and_gradients(shape, kind, gate, gpu):
    module = objective(shape, kind=kind, gate=gate, weight_std=0.15)
    loss, naive = (
        module(PackedBatches(STREAM, gpu=gpu, static_shapes=gpu)(3))[0],
        naive_loss(module.network, STREAM(3), kind),
    )
    torch.testing.assert_close(loss, naive, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(gradients(loss, module), gradients(naive, module), atol=1e-4, rtol=1e-3)


def test_the_log_counts_answers_alone():
    module, examples = objective(), STREAM(0)
    _, (_, accuracy, exit_mass) = module(PackedBatches(STREAM, gpu=False, static_shapes=False)(0))
    right = [
        module.network.head(tiny.naive_hidden(module.network, tokens[:length])[-1]).argmax(1) == answer
        for tokens, length, answer in zip(examples.tokens, examples.lengths, examples.answers, strict=True)
    ]
    torch.testing.assert_close(accuracy, torch.stack(right).float().mean(0))
    torch.testing.assert_close(exit_mass, torch.tensor(PRIOR))


def test_a_detached_gate_leaves_the_backbones_gradients_those_of_the_fixed_prior():
    batch, fixed = PackedBatches(STREAM, gpu=False, static_shapes=False)(0), objective()
    want = gradients(fixed(batch)[0], fixed)
    found = {}
    for kind in ("detached", "gate"):
        module = objective(kind=kind)
        module.load_state_dict(fixed.state_dict(), strict=False)
        found[kind] = gradients(module(batch)[0], module)
    assert all(torch.equal(found["detached"][name], gradient) for name, gradient in want.items())
    assert not any(torch.equal(found["gate"][name], gradient) for name, gradient in want.items())
    torch.testing.assert_close(
        found["detached"]["network.gate.0.weight"], found["gate"]["network.gate.0.weight"]
    )


def take_steps(module, count, *, dtype=torch.float32, gpu=False, **settings):
    step = Step(module, TrainSettings(**{"steps": count, "warmup": 2, "lr": 0.003} | settings), dtype)
    batches = PackedBatches(STREAM, gpu=gpu, static_shapes=True)
    return step, torch.stack([step(number, batches(number)).clone() for number in range(count)]).cpu()


def test_a_detached_gate_leaves_the_trained_backbone_unchanged():
    fixed, detached = objective(), objective(kind="detached")
    detached.load_state_dict(fixed.state_dict(), strict=False)
    for module in (fixed, detached):
        take_steps(module, 4, clip=0.01, optimiser="muon")
    assert all(
        torch.equal(weight, detached.state_dict()[name]) for name, weight in fixed.state_dict().items()
    )


@given(st.lists(st.integers(1, 20), min_size=1, max_size=60), st.integers(20, 50))
def test_first_fit_equals_placing_one_at_a_time(lengths, row_length):
    used, starts = [0] * len(lengths), {}
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        row = next(row for row, taken in enumerate(used) if taken + lengths[index] <= row_length)
        starts[index] = row * row_length + used[row]
        used[row] += lengths[index]
    assert first_fit(np.array(lengths), row_length).tolist() == [
        starts[index] for index in range(len(lengths))
    ]


def test_balanced_lengths_pack_without_padding():
    stream = Parity(difficulty=(1, 8), marker=False).stream(64, 0)
    assert PackedBatches(stream, gpu=False, static_shapes=False)(0).tokens.numel() == stream(0).lengths.sum()


def test_the_processes_shares_add_up_to_the_whole_batch():
    module = objective()
    whole = module(PackedBatches(STREAM, gpu=False, static_shapes=False)(0))
    shares = [
        module(PackedBatches(STREAM, gpu=False, static_shapes=False, rank=rank, world_size=5)(0))
        for rank in range(5)
    ]
    torch.testing.assert_close([sum(parts) for parts in zip(*shares, strict=True)], list(whole))


def test_the_schedules():
    paper = TrainSettings()
    assert [schedule(paper, step) for step in (999, 2000, 21_000, 40_000)] == pytest.approx(
        [0.5, 1, 0.55, 0.1]
    )
    flat = TrainSettings(steps=1000, warmup=50, decay="linear", decay_share=0.4, final_lr_share=0)
    assert [schedule(flat, step) for step in (50, 600, 900)] == pytest.approx([1, 1, 0.25])


@pytest.mark.parametrize("shape", [(24, 8), (8, 24)])
def test_muon_follows_pytorchs_own(shape):
    torch.manual_seed(0)
    ours, theirs = (torch.nn.Parameter(torch.ones(shape)) for _ in range(2))
    optimisers = [Muon([ours], lr=torch.tensor(0.1), weight_decay=0.1), torch.optim.Muon([theirs], lr=0.1)]
    for _ in range(3):
        ours.grad = torch.randn(shape)
        theirs.grad = ours.grad.clone()
        for optimiser in optimisers:
            optimiser.step()
    assert (ours - theirs).norm() < 0.04 * (theirs - 1).norm()  # theirs is rounded to bfloat16


def test_the_compilers_trace_of_the_loop_equals_the_eager_loop():
    module, batch = objective(weight_std=0.1), PackedBatches(STREAM, gpu=False, static_shapes=False)(0)
    eager = module(batch)[0]
    module.network.loop = torch.compile(module.network.loop, backend="eager", fullgraph=True)
    torch.testing.assert_close(module(batch)[0], eager)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "kind", "optimiser"), [("paper", "gate", "adamw"), ("small", "detached", "adamw")]
)
def test_graphed_steps_on_a_gpu_follow_the_cpus(shape, kind, optimiser):
    _, want = take_steps(objective(shape, kind=kind, weight_std=0.1), 10, optimiser=optimiser)
    step, found = take_steps(
        objective(shape, kind=kind, weight_std=0.1).cuda(), 10, gpu=True, optimiser=optimiser
    )
    assert step.graphed.graphs
    torch.testing.assert_close(found[:, 0], want[:, 0], atol=2e-3, rtol=0)


@pytest.mark.gpu
def test_compiled_bfloat16_steps_follow_float32_and_never_wait_for_the_gpu():
    _, want = take_steps(objective(weight_std=0.1), 8, optimiser="muon")
    module = objective(weight_std=0.1).cuda()
    step, found = take_steps(module, 8, gpu=True, dtype=torch.bfloat16, optimiser="muon", compile=True)
    torch.testing.assert_close(found[:, 0], want[:, 0], atol=0.05, rtol=0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        measures = step(8, PackedBatches(STREAM, gpu=True, static_shapes=True)(8))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert math.isfinite(measures.sum())
