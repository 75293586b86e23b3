"""Ouro (Zhu et al. 2025, arXiv:2510.25741), which loops its whole stack and has a learned exit gate."""

from collections.abc import Sequence
from typing import ClassVar, Literal, Self

import torch
from torch import Tensor, nn

from haltwise.core.act import mix
from haltwise.core.losses import Gate
from haltwise.core.protocols import at_targets
from haltwise.models.hub import Count
from haltwise.models.lm.attention import AttentionBackend
from haltwise.models.lm.config import DecoderConfig
from haltwise.models.lm.network import MLP, Attention, RMSNorm, Stack, StackNetwork, run_layers
from haltwise.utils.devices import compiled

INITIAL_STD = 0.02


class OuroConfig(DecoderConfig):
    total_ut_steps: Count = 4
    early_exit_threshold: Literal[1] = 1  # a policy decides where to exit, not the config


class Layer(nn.Module):
    """A decoder layer with a norm before and after each residual branch."""

    def __init__(self, config: OuroConfig) -> None:
        super().__init__()
        self.self_attn = Attention(config)
        self.mlp = MLP(config)
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.input_layernorm_2 = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.post_attention_layernorm_2 = RMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, x: Tensor, backend: AttentionBackend, cache_index: int) -> Tensor:
        x = x + self.input_layernorm_2(self.self_attn(self.input_layernorm(x), backend, cache_index))
        return x + self.post_attention_layernorm_2(self.mlp(self.post_attention_layernorm(x)))


class GatedStack(Stack):
    def __init__(self, config: OuroConfig) -> None:
        super().__init__(config, (Layer(config) for _ in range(config.num_hidden_layers)))
        self.early_exit_gate = nn.Linear(config.hidden_size, 1)


class Ouro(StackNetwork):
    """The Ouro network. A loop's normed output feeds the gate, the head and the next loop."""

    config_class: ClassVar[type[OuroConfig]] = OuroConfig
    options = ("loops",)
    config: OuroConfig
    model: GatedStack

    def __init__(self, config: OuroConfig, *, loops: int | None = None) -> None:
        super().__init__(config, GatedStack(config))
        self.loops = loops or config.total_ut_steps
        self.layers_per_loop = config.num_hidden_layers
        self.cache_layers = self.loops * self.layers_per_loop

    def loop(self, state: Tensor, loop: int, backend: AttentionBackend) -> Tensor:
        return self.model.norm(
            run_layers(self.model.layers, state, backend, (loop - 1) * self.layers_per_loop)
        )

    def hidden(self, state: Tensor) -> Tensor:
        return state

    def gate(self, hidden: Tensor) -> Tensor:
        return self.model.early_exit_gate(hidden).squeeze(-1)

    @property
    def has_gate(self) -> bool:  # type: ignore[override]
        """Whether the gate was trained. An untrained gate is still zero, and gives no signal."""
        return bool(self.model.early_exit_gate.weight.any())

    @torch.no_grad()
    def initialise(self, generator: torch.Generator | None = None) -> Self:
        """Initialise the weights for training from scratch: normal matrices, and a gate of zero.

        Each branch is normed before it is added, so it would swamp small embeddings. They therefore start
        at the scale of a loop's normed output, unless they are tied to the head.
        """
        embedding_std = 0.1 if self.lm_head is None else 1.0
        for name, weight in self.named_parameters():
            if "early_exit_gate" in name:
                weight.zero_()
            elif weight.ndim == 1:
                weight.fill_(embedding_std / 2 if name.endswith("layernorm_2.weight") else 1)
            else:
                std = embedding_std if "embed_tokens" in name else INITIAL_STD
                weight.normal_(0, std, generator=generator)
        return self


class ACTOuroConfig(OuroConfig):
    model_type: str  # kept, so that the fingerprint differs from that of an Ouro with the same weights


class ACTOuro(Ouro):
    """An Ouro that was trained with the objective `act`, so its head reads each token's mix of its loops.

    A state [B, S, 3D + 1] is Ouro's own, followed by the three results of `mix`. It is float32, because
    16 bits cannot tell when the halting probabilities reach 0.99.
    """

    config_class = ACTOuroConfig

    def embed(self, ids: Tensor, backend: AttentionBackend) -> Tensor:
        hidden = super().embed(ids, backend).float()
        zeros = torch.zeros_like(hidden)
        return torch.cat([hidden, zeros, zeros, torch.ones_like(hidden[..., :1])], -1)

    def loop(self, state: Tensor, loop: int, backend: AttentionBackend) -> Tensor:
        hidden = super().loop(self.hidden(state), loop, backend)
        *_, mixed, left = state.split(self.config.hidden_size, -1)
        answer, mixed, left = mix(hidden.float(), self.gate(hidden).float()[..., None], mixed, left)
        return torch.cat([hidden.float(), answer, mixed, left], -1)

    def hidden(self, state: Tensor) -> Tensor:
        return state.split(self.config.hidden_size, -1)[0].to(self.embeddings.dtype)

    def features(self, state: Tensor, backend: AttentionBackend) -> Tensor:
        return state.split(self.config.hidden_size, -1)[1].to(self.embeddings.dtype)


class TrainableOuro(nn.Module):
    """Ouro behind the trainer's interface. Each row is one sequence. Without `gated`, the gate is frozen."""

    def __init__(self, ouro: Ouro, *, gated: bool) -> None:
        super().__init__()
        self.ouro = ouro.requires_grad_(True)
        self.layers = ouro.model.layers
        self.gate = None
        ouro.model.early_exit_gate.requires_grad_(gated)
        if gated:
            self.gate = Gate("linear", ouro.config.hidden_size, 0)
            self.gate[0] = ouro.model.early_exit_gate

    def unroll(
        self, tokens: Tensor, positions: Tensor, target_indices: Tensor, rows: Sequence[int] = ()
    ) -> Tensor:
        states = self.ouro(tokens, rows)
        return torch.stack([at_targets(self.ouro.hidden(state), target_indices) for state in states], 1)

    def head(self, hidden: Tensor) -> Tensor:
        return self.ouro.head(hidden)

    def compile_loop(self) -> None:
        # Without a cache the loop's number changes nothing, and each number would be compiled anew.
        first_loop = compiled(self.ouro.loop, dynamic=False)
        self.ouro.loop = lambda state, loop, backend: first_loop(state, 1, backend)  # type: ignore[method-assign]
