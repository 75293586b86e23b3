"""The `Network` interface of all language models, and the layers that their families share.

Submodules are named as in the checkpoints, so a state dict loads without renaming.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from haltwise.models.hub import Config
from haltwise.models.lm.attention import AttentionBackend, CachedBackend, CausalAttention, Rotary
from haltwise.models.lm.config import DecoderConfig
from haltwise.models.lm.products import Linear, fast_linear


def embedding(vocabulary: int, width: int) -> nn.Embedding:
    """Make an embedding of zeros, because random initialisation on the meta device takes seconds."""
    return nn.Embedding.from_pretrained(torch.zeros(vocabulary, width), freeze=False)


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps
        # As tensors, since an operation first turns a Python number into one.
        self.zero, self.least_norm = torch.tensor([0, (width * eps) ** 0.5], device="cpu")

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cpu and x.dtype == torch.float32 and not torch.is_grad_enabled():
            # A CPU has no fused kernel, and for a few tokens these four operations take a third of the time.
            norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True).hypot(self.least_norm)
            return torch.addcdiv(self.zero, x * self.weight, norm, value=x.shape[-1] ** 0.5)
        # rms_norm works in float32 and casts back. The weight comes after the cast, as in the originals.
        return F.rms_norm(x, x.shape[-1:], eps=self.eps) * self.weight


class Attention(nn.Module):
    """Llama's self-attention, with RoPE and optionally grouped queries."""

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        width = config.hidden_size
        size = config.head_size
        self.heads = (-1, size)
        self.q_proj = Linear(width, config.num_attention_heads * size)
        self.k_proj = Linear(width, config.key_heads * size)
        self.v_proj = Linear(width, config.key_heads * size)
        self.o_proj = Linear(config.num_attention_heads * size, width)

    def forward(self, x: Tensor, backend: AttentionBackend, cache_index: int) -> Tensor:
        queries = backend.rotate(self.q_proj(x).unflatten(-1, self.heads))
        return self.o_proj(
            backend.attend(cache_index, queries, *self.keys_and_values(x, backend)).flatten(-2)
        )

    def keys_and_values(self, x: Tensor, backend: AttentionBackend) -> tuple[Tensor, Tensor]:
        """Return the rotated keys and the values, as a KV cache stores them."""
        keys = self.k_proj(x).unflatten(-1, self.heads)
        values = self.v_proj(x).unflatten(-1, self.heads)
        return backend.rotate(keys), values


class MLP(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.gate_proj = Linear(config.hidden_size, config.intermediate_size)
        self.up_proj = Linear(config.hidden_size, config.intermediate_size)
        self.down_proj = Linear(config.intermediate_size, config.hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Network(nn.Module, ABC):
    """A looped language model, as scoring and generation use it. Each family is a subclass.

    With state_0 = embed(ids) and state_t = loop(state_{t-1}), the logits after loop t are
    head(features(state_t)). Ids are [B, S] and states [B, S, ...]. Tokens interact only in
    `backend.attend`. Where `loop` gets tokens that are at different loops, the backend offsets each one's
    cache index.
    """

    config_class: ClassVar[type[Config]]
    options: ClassVar[tuple[str, ...]]  # the keyword arguments of `read_checkpoint` that the family takes
    config: Config
    loops: int
    context_length: int
    rotary: Rotary
    cache_layers: int  # the layers of a KV cache; those of the loops come first, in order
    layers_per_loop: int
    kv_shape: tuple[int, int]  # (heads, head size) of one token's key or value
    embed_cost = logits_cost = 0.0  # the work of `embed` and of `features`, in loops
    has_gate = False
    is_looped = True  # whether every loop has the same weights, so that one call can serve different loops

    @property
    @abstractmethod
    def embeddings(self) -> Tensor:
        """The token embeddings [V, D], which also give the model's device and dtype."""

    @property
    def depths(self) -> int | tuple[int, ...]:
        """Where the exits are, as the fingerprint records it: by default, the number of loops."""
        return self.loops

    @property
    def trained_loops(self) -> int:
        """The most loops that the model was trained with, if it was built with its config's number."""
        return self.loops

    @abstractmethod
    def embed(self, ids: Tensor, backend: AttentionBackend) -> Tensor: ...

    @abstractmethod
    def loop(self, state: Tensor, loop: int, backend: AttentionBackend) -> Tensor:
        """Return the state after this loop. Loops are counted from 1."""

    @abstractmethod
    def hidden(self, state: Tensor) -> Tensor:
        """Return the part of a state that the hidden-state signals and the gate read."""

    def features(self, state: Tensor, backend: AttentionBackend) -> Tensor:
        """Return the input of the head."""
        return self.hidden(state)

    def head(self, features: Tensor) -> Tensor:
        return fast_linear(features, self.embeddings)

    def gate(self, hidden: Tensor) -> Tensor:
        """Return the exit logits [...]. Only a network with `has_gate` implements this."""
        raise NotImplementedError

    def fill_skipped_kv(self, state: Tensor, loop: int, backend: CachedBackend) -> None:
        """Write this loop's keys and values for tokens that have exited before it.

        A looped network needs no such method, since the keys and values of a token's last loop are copied.
        """
        raise NotImplementedError

    def work(self, depth: int) -> float:
        """Return the work of reaching this depth, in loops of the mean size."""
        return depth

    @property
    @abstractmethod
    def loop_weights(self) -> float:
        """The weights that a token passes in a loop, on average over the loops that an exit can skip."""

    @property
    def head_cost(self) -> float:
        """The work of `head` for one token, in loops."""
        return self.embeddings.numel() / self.loop_weights

    def cost(self, depth: int) -> float:
        """Return the work of a generated token that exits at this depth, including `fill_skipped_kv`."""
        return self.work(depth)

    def tensor_name(self, stored: str) -> str:
        """Return this network's name for a tensor of a checkpoint."""
        return stored

    def optional_tensors(self) -> dict[str, Tensor | None]:
        """Return the redundant tensors that a checkpoint may hold, with their values (None for any)."""
        return {}

    def forward(self, ids: Tensor, rows: Sequence[int] = ()) -> list[Tensor]:
        """Return the state after each loop, computed with gradients and without a cache.

        `rows` has the number of rows, from the first, that run each loop. By default, all do.
        """
        backend = CausalAttention(self.rotary, ids, self.embeddings.dtype)
        states = [self.embed(ids, backend)]
        for loop in range(1, self.loops + 1):
            states.append(self.loop(states[-1][: rows[loop - 1] if rows else None], loop, backend))
        return states[1:]


class Stack(nn.Module):
    """The submodule that transformers' checkpoints call `model`."""

    def __init__(self, config: DecoderConfig, layers: Iterable[nn.Module]) -> None:
        super().__init__()
        self.embed_tokens = embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(layers)
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)


class StackNetwork(Network):
    """The structure that Ouro and Llama share: embeddings, layers, a final norm and a head."""

    def __init__(self, config: DecoderConfig, model: Stack) -> None:
        super().__init__()
        self.config = config
        self.model = model
        self.lm_head = None if config.tie_word_embeddings else Linear(config.hidden_size, config.vocab_size)
        self.context_length = config.max_position_embeddings
        self.rotary = Rotary(config.head_size, config.rope_theta, config.rope_scaling)
        self.kv_shape = (config.key_heads, config.head_size)

    @property
    def embeddings(self) -> Tensor:
        return self.model.embed_tokens.weight

    @property
    def loop_weights(self) -> float:
        return weight_count(self.model.layers)

    def embed(self, ids: Tensor, backend: AttentionBackend) -> Tensor:
        return self.model.embed_tokens(ids)

    def head(self, features: Tensor) -> Tensor:
        return super().head(features) if self.lm_head is None else self.lm_head(features)

    def tensor_name(self, stored: str) -> str:
        """A model that was saved without its head has no prefix."""
        return f"model.{stored}" if stored.startswith(("embed_tokens.", "layers.", "norm.")) else stored

    def optional_tensors(self) -> dict[str, Tensor | None]:
        layers = range(len(self.model.layers))  # older checkpoints hold a buffer that transformers ignores
        ignored = dict.fromkeys(f"model.layers.{layer}.self_attn.rotary_emb.inv_freq" for layer in layers)
        return ignored | ({"lm_head.weight": self.embeddings} if self.lm_head is None else {})


def run_layers(layers: Iterable[nn.Module], x: Tensor, backend: AttentionBackend, first_index: int) -> Tensor:
    """Apply layers in turn, which have consecutive places in a KV cache."""
    for cache_index, layer in enumerate(layers, first_index):
        x = layer(x, backend, cache_index)
    return x


def weight_count(*modules: nn.Module) -> int:
    """Count the modules' parameters, as a measure of their work for one token."""
    return sum(weight.numel() for module in modules for weight in module.parameters())
