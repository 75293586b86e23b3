"""`compile_loop()` runs the real compiler on the CPU, and changes neither results nor gradients."""

import os
import shutil

import pytest
import torch

from haltwise.models.lm.ouro import Ouro, OuroConfig, TrainableOuro
from haltwise.models.transformer.network import LoopedTransformer, ModelSettings

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which(os.environ.get("CXX", "g++")), reason="needs a C++ compiler"),
]

TOKENS = torch.randint(11, (2, 6), generator=torch.Generator().manual_seed(0))
POSITIONS = torch.tensor([[0, 1, 2, 3, 4, 5], [0, 1, 0, 1, 2, 3]])  # the second row packs two sequences
TARGET_INDICES = torch.tensor([2, 5, 7, 11])


def looped_transformer():
    # RoPE takes a branch of its own under the compiler.
    settings = ModelSettings(loops=2, layers=1, width=8, heads=2, positions="rope", weight_std=0.4)
    return LoopedTransformer(settings, vocabulary=11, classes=5, gate=None)


def trainable_ouro():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    return TrainableOuro(Ouro(OuroConfig(vocab_size=11, total_ut_steps=2, **sizes)), gated=False)


def logits_and_gradients(network):
    network.zero_grad()
    logits = network.head(network.unroll(TOKENS, POSITIONS, TARGET_INDICES))
    logits.logsumexp(-1).sum().backward()
    trained = {name: weight for name, weight in network.named_parameters() if weight.requires_grad}
    return logits.detach(), {name: weight.grad.clone() for name, weight in trained.items()}


@pytest.mark.parametrize("make", [looped_transformer, trainable_ouro])
def test_the_compiled_loop_gives_the_eager_logits_and_gradients(make):
    torch.manual_seed(0)
    network = make()
    for weight in network.parameters():
        weight.data += 0.3 * torch.randn_like(weight)
    eager, names = logits_and_gradients(network), list(network.state_dict())
    assert all(gradient.any() for gradient in eager[1].values())

    torch.compiler.reset()
    network.compile_loop()
    # Forbidding compilation shows that the next call does go through the compiler.
    with torch.compiler.set_stance("fail_on_recompile"), pytest.raises(RuntimeError, match="recompile"):
        logits_and_gradients(network)
    torch.testing.assert_close(logits_and_gradients(network), eager, atol=1e-4, rtol=1e-4)
    assert list(network.state_dict()) == names  # checkpoints keep their tensor names
