"""What the runtime needs of a language model, whatever its family."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

from torch import Tensor, nn

from haltwise.models.language.attention import CachedContext, Causal, Context, Rotary
from haltwise.models.language.config import Config, DecoderConfig
from haltwise.models.language.layers import RMSNorm, embedding, linear, product


class Network(nn.Module, ABC):
    """logits_t = head(features(state_t)), where state_t = loop(state_{t-1}) and state_0 = embed(ids).

    Ids are [B, S] and states [B, S, ...]. Tokens meet only in `context.attend`.
    """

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
