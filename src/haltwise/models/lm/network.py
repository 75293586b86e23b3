"""The layers that the families share. Attributes are named as in the checkpoints.

What the runtime needs of a language model, whatever its family.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from haltwise.models.lm.attention import CachedContext, Causal, Context, Rotary
from haltwise.models.lm.config import Config, DecoderConfig

FEW_ROWS, LARGE_WEIGHT = 64, 2**16


def product(x: Tensor, weight: Tensor) -> Tensor:
    """x Wᵀ. For the few rows of a generating batch, a CPU is quicker at (W xᵀ)ᵀ."""
    if x.is_cpu and 1 < x.numel() // x.shape[-1] <= FEW_ROWS and weight.numel() >= LARGE_WEIGHT:
        return (weight @ x.flatten(0, -2).T).T.contiguous().unflatten(0, x.shape[:-1])
    return F.linear(x, weight)


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return product(x, self.weight)


def linear(inputs: int, outputs: int) -> nn.Linear:
    return Linear(inputs, outputs, bias=False)


def embedding(vocabulary: int, width: int) -> nn.Embedding:
    """Zeros, to be loaded or initialised: drawing random ones on the meta device takes seconds."""
    return nn.Embedding.from_pretrained(torch.zeros(vocabulary, width), freeze=False)


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(width)), eps

    def forward(self, x: Tensor) -> Tensor:
        # rms_norm works in float32 and casts back. The weight comes after the cast, as in the originals.
        return F.rms_norm(x, x.shape[-1:], eps=self.eps) * self.weight


class Attention(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        width, size = config.hidden_size, config.head_size
        self.heads = (-1, size)
        self.q_proj = linear(width, config.num_attention_heads * size)
        self.k_proj = linear(width, config.key_heads * size)
        self.v_proj = linear(width, config.key_heads * size)
        self.o_proj = linear(config.num_attention_heads * size, width)

    def forward(self, x: Tensor, context: Context, slot: int) -> Tensor:
        queries = context.rotate(self.q_proj(x).unflatten(-1, self.heads))
        return self.o_proj(context.attend(slot, queries, *self.entries(x, context)).flatten(-2))

    def entries(self, x: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        """The keys and values, as a cache holds them."""
        keys, values = self.k_proj(x).unflatten(-1, self.heads), self.v_proj(x).unflatten(-1, self.heads)
        return context.rotate(keys), values


class MLP(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.gate_proj = linear(config.hidden_size, config.intermediate_size)
        self.up_proj = linear(config.hidden_size, config.intermediate_size)
        self.down_proj = linear(config.intermediate_size, config.hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Network(nn.Module, ABC):
    """logits_t = head(features(state_t)), where state_t = loop(state_{t-1}) and state_0 = embed(ids).

    Ids are [B, S] and states [B, S, ...]. Tokens meet only in `context.attend`.
    """

    config_class: ClassVar[type[Config]]
    options: ClassVar[tuple[str, ...]]  # the keyword arguments of `read_checkpoint` that the family takes
    config: Config
    loops: int
    context_length: int
    rotary: Rotary
    slots: int  # in a cache; the loops' slots come first, in order
    slots_per_loop: int
    entry_shape: tuple[int, int]  # a key's or a value's heads and head size
    logits_cost = 0.0  # the work of `features`, in loops
    has_gate = False

    @property
    @abstractmethod
    def embeddings(self) -> Tensor:
        """[V, D]."""

    @property
    def depths(self) -> int | tuple[int, ...]:
        """Where the exits are, as the fingerprint records it: by default, the number of loops."""
        return self.loops

    @abstractmethod
    def embed(self, ids: Tensor, context: Context) -> Tensor: ...

    @abstractmethod
    def loop(self, state: Tensor, loop: int, context: Context) -> Tensor:
        """`loop` counts from 1."""

    @abstractmethod
    def hidden(self, state: Tensor) -> Tensor:
        """What the hidden-state signals and the gate read."""

    def features(self, state: Tensor, context: Context) -> Tensor:
        """What the head reads."""
        return self.hidden(state)

    def head(self, features: Tensor) -> Tensor:
        return product(features, self.embeddings)

    def gate(self, hidden: Tensor) -> Tensor:
        """Exit logits [...], where `has_gate`."""
        raise NotImplementedError

    def skip(self, state: Tensor, loop: int, context: CachedContext) -> None:
        """These tokens exit after `loop`: deeper loops will read their deepest entry for the same layer."""
        done = loop * self.slots_per_loop
        context.repeat(slice(done - self.slots_per_loop, done), slice(done, self.loops * self.slots_per_loop))

    def work(self, depth: int) -> float:
        """What it takes to reach this depth, in loops of the mean size."""
        return depth

    def cost(self, depth: int) -> float:
        """The work of a generated token that exits at this depth, with what `skip` then does."""
        return self.work(depth)

    def derived(self) -> dict[str, Tensor | None]:
        """Tensors that a checkpoint may hold though it need not, with the values that they must have."""
        return {}

    def forward(self, ids: Tensor) -> list[Tensor]:
        """The state after each loop, with no cache. Gradients flow through it."""
        context = Causal(self.rotary, ids, self.embeddings.dtype)
        states = [self.embed(ids, context)]
        for loop in range(1, self.loops + 1):
            states.append(self.loop(states[-1], loop, context))
        return states[1:]


class Stack(nn.Module):
    def __init__(self, config: DecoderConfig, layers: Iterable[nn.Module]) -> None:
        super().__init__()
        self.embed_tokens = embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(layers)
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)


class StackNetwork(Network):
    """The frame that Ouro and Llama share: embeddings, layers, a final norm and a head."""

    def __init__(self, config: DecoderConfig, model: Stack) -> None:
        super().__init__()
        self.config, self.model = config, model
        self.lm_head = None if config.tie_word_embeddings else linear(config.hidden_size, config.vocab_size)
        self.context_length = config.max_position_embeddings
        self.rotary = Rotary(config.head_size, config.rope_theta, config.rope_scaling)
        self.entry_shape = (config.key_heads, config.head_size)

    @property
    def embeddings(self) -> Tensor:
        return self.model.embed_tokens.weight

    def embed(self, ids: Tensor, context: Context) -> Tensor:
        return self.model.embed_tokens(ids)

    def head(self, features: Tensor) -> Tensor:
        return super().head(features) if self.lm_head is None else self.lm_head(features)

    def derived(self) -> dict[str, Tensor | None]:
        layers = range(len(self.model.layers))  # older checkpoints hold a buffer that transformers ignores
        unread = dict.fromkeys(f"model.layers.{layer}.self_attn.rotary_emb.inv_freq" for layer in layers)
        return unread | ({"lm_head.weight": self.embeddings} if self.lm_head is None else {})


def weight_count(*modules: nn.Module) -> int:
    """A measure of their work for one token."""
    return sum(weight.numel() for module in modules for weight in module.parameters())
