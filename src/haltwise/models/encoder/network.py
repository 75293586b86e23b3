"""One forward pass for ALBERT, BERT, RoBERTa, XLM-R and DistilBERT.

All are the same post-norm layer. ALBERT applies one such layer at every depth, so it is a looped model;
in the others a "loop" is the next layer. Tokens are packed, [tokens, D], so padding costs no matrix products.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from haltwise.core.tasks import ENCODER_TASKS, EncoderTask
from haltwise.models.encoder.config import EncoderConfig
from haltwise.models.encoder.exits import MOST_KEPT_TOKENS, Tokens, WithExits

CLASSIFICATION = ENCODER_TASKS["classification"]
ACTIVATIONS = {"gelu": nn.GELU(), "gelu_new": nn.GELU("tanh"), "relu": nn.ReLU(), "tanh": nn.Tanh()}
SHORT = 16  # texts of up to this many tokens are padded together for attention


class Packing:
    """Where each text's tokens lie in a packed batch. Only attention pads, among texts of similar length."""

    def __init__(
        self, lengths: NDArray[np.int64], device: torch.device, splits: NDArray | None = None
    ) -> None:
        self.lengths = lengths
        self.starts = lengths.cumsum() - lengths
        self.device = device
        self.splits = splits  # the length of each pair's first text, where that is needed

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Attention within each text, on [tokens, heads, head size]."""
        if self.lengths.min() == self.lengths.max():
            return _attention(x.unflatten(0, (len(self.lengths), -1)) for x in (q, k, v))
        buckets, order = self._buckets
        padded = [
            _attention((x.index_select(0, tokens).unflatten(0, mask.shape) for x in (q, k, v)), mask)
            for tokens, mask in buckets
        ]
        return torch.cat(padded).index_select(0, order)

    def mean(self, x: Tensor) -> Tensor:
        """[tokens, D] to each text's mean [N, D]."""
        return F.embedding_bag(torch.arange(len(x), device=self.device), x.float(), self.offsets, mode="mean")

    def select(self, rows: NDArray[np.int64]) -> tuple["Packing", Tensor]:
        """The packing of these texts alone, and the indices of their tokens."""
        kept = Packing(self.lengths[rows], self.device, None if self.splits is None else self.splits[rows])
        shift = np.repeat(self.starts[rows] - kept.starts, kept.lengths)
        return kept, self.tensor(np.arange(len(shift)) + shift)

    def tensor(self, values: NDArray) -> Tensor:
        return torch.from_numpy(values).to(self.device)

    @cached_property
    def offsets(self) -> Tensor:
        return self.tensor(self.starts)

    @cached_property
    def _buckets(self) -> tuple[list[tuple[Tensor, Tensor]], Tensor]:
        """Each bucket's token indices and mask [rows, longest], and each token's place among all of those."""
        doublings = np.ceil(np.log2(self.lengths / max(2 * self.lengths.min(), SHORT))).clip(min=0)
        buckets = []
        order = np.empty(self.lengths.sum(), np.int64)
        done = 0
        for rows in (doublings == each for each in np.unique(doublings)):
            positions = np.arange(self.lengths[rows].max())
            mask = positions < self.lengths[rows, None]
            tokens = self.starts[rows, None] + positions * mask
            order[tokens[mask]] = done + np.flatnonzero(mask)
            buckets.append((self.tensor(tokens.ravel()), self.tensor(mask)))
            done += mask.size
        return buckets, self.tensor(order)


def _attention(qkv: Iterable[Tensor], mask: Tensor | None = None) -> Tensor:
    """Three of [rows, L, heads, head size] to [rows * L, D]."""
    q, k, v = (each.transpose(1, 2) for each in qkv)
    keys = None if mask is None else mask[:, None, None]
    if q.is_cpu and q.requires_grad:  # a CPU's backward kernel is many times slower in bfloat16
        with torch.autocast("cpu", enabled=False):
            mixed = F.scaled_dot_product_attention(q.float(), k.float(), v.float(), keys)
    else:
        mixed = F.scaled_dot_product_attention(q, k, v, keys)
    return mixed.transpose(1, 2).flatten(2).flatten(0, 1)


class Layer(nn.Module):
    """Attention and an MLP, each followed by a layer norm."""

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        width = config.hidden_size
        mlp_dim = config.intermediate_size
        eps = config.layer_norm_eps
        self.heads = config.num_attention_heads
        self.activation = ACTIVATIONS[config.hidden_act]
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (nn.Linear(width, width) for _ in range(4))
        self.up_proj = nn.Linear(width, mlp_dim)
        self.down_proj = nn.Linear(mlp_dim, width)
        self.attention_norm = nn.LayerNorm(width, eps)
        self.mlp_norm = nn.LayerNorm(width, eps)
        self.dropout = nn.Dropout(0.0)

    def forward(self, x: Tensor, packing: Packing) -> Tensor:
        q, k, v = (each(x).view(len(x), self.heads, -1) for each in (self.q_proj, self.k_proj, self.v_proj))
        x = self.attention_norm(x + self.dropout(self.o_proj(packing.attend(q, k, v))))
        return self.mlp_norm(x + self.dropout(self.down_proj(self.activation(self.up_proj(x)))))


class Embeddings(nn.Module):
    """The sum of word, position and token-type embeddings. ALBERT's are narrow, and then projected."""

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        size = config.embedding_size or config.hidden_size
        self.padding_id = config.pad_token_id
        self.words = nn.Embedding(config.vocab_size, size)
        self.positions = nn.Embedding(config.max_position_embeddings, size)
        self.types = nn.Embedding(config.type_vocab_size, size) if config.type_vocab_size else None
        self.norm = nn.LayerNorm(size, config.layer_norm_eps)
        self.dropout = nn.Dropout(0.0)
        self.projection = nn.Linear(size, config.hidden_size) if config.embedding_size else nn.Identity()

    def forward(self, tokens: Tokens, packing: Packing) -> Tensor:
        ids, types = tokens.T.astype(np.int64)
        positions = np.arange(len(ids)) - packing.starts.repeat(packing.lengths)
        if self.padding_id is not None:  # RoBERTa counts from after this id, and skips tokens that have it
            counts = ids != self.padding_id
            before = (counts.cumsum() - counts)[packing.starts].repeat(packing.lengths)
            positions = (counts.cumsum() - before) * counts + self.padding_id
        x = self.words(packing.tensor(ids)) + self.positions(packing.tensor(positions))
        if self.types is not None:
            x = x + self.types(packing.tensor(types.clip(max=self.types.num_embeddings - 1)))
        return self.projection(self.dropout(self.norm(x)))


def classifier(config: EncoderConfig, classes: int) -> nn.Sequential:
    """The head that transformers gives this family for sequence classification."""
    width = config.hidden_size
    activation = ACTIVATIONS[config.classifier_act]
    return nn.Sequential(nn.Linear(width, width), activation, nn.Linear(width, classes))


class State(NamedTuple):
    x: Tensor  # [tokens, D]
    packing: Packing
    depth: int = 0


class Encoder(WithExits):
    """Its classifier reads the first token."""

    def __init__(self, config: EncoderConfig, classes: int = 0, task: EncoderTask = CLASSIFICATION) -> None:
        """With `classes`, it has its family's own classifier."""
        super().__init__(config.num_hidden_layers, config.hidden_size, task)
        self.config = config
        self.embeddings = Embeddings(config)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.groups * config.inner_group_num))
        self.replace_classifier(classes)
        self.add_exits(0, None, None)

    @property
    def output_layer(self) -> nn.Linear | None:
        return cast(nn.Linear, self.classifier[-1]) if self.classifier else self.tagger

    def replace_classifier(self, classes: int) -> None:
        tags = self.task.reads == "tokens"
        self.classifier = classifier(self.config, classes) if classes and not tags else None
        self.tagger = nn.Linear(self.width, classes) if classes and tags else None

    def cast(self, dtype: torch.dtype) -> None:
        self.embeddings.to(dtype)
        self.layers.to(dtype)

    def start(self, inputs: Sequence[Tokens]) -> State:
        splits = None
        if self.task.reads == "pair":
            splits = np.array([np.argmax(each[:, 0] == each[-1, 0]) + 1 for each in inputs])
        packing = Packing(np.array([len(each) for each in inputs]), self.device, splits)
        return State(self.embeddings(np.concatenate(inputs), packing), packing)

    def step(self, state: State, loop: int) -> State:
        x, packing, _ = state
        for layer in map(self.layers.__getitem__, self.config.layers_at(loop)):
            recompute = x.requires_grad and len(x) > MOST_KEPT_TOKENS
            x = checkpoint(layer, x, packing, use_reentrant=False) if recompute else layer(x, packing)
        return State(x, packing, loop)

    def mean(self, state: State) -> Tensor:
        return state.packing.mean(state.x)

    def pair_summary(self, state: State) -> Tensor:
        x = state.x.float()
        packing = state.packing
        assert packing.splits is not None
        bounds = packing.tensor(np.stack([packing.starts, packing.starts + packing.splits], 1).ravel())
        means = F.embedding_bag(torch.arange(len(x), device=x.device), x, bounds, mode="mean")
        return torch.cat([x[packing.offsets], means.view(len(packing.lengths), -1)], 1)

    def tokens(self, state: State) -> tuple[Tensor, Tensor]:
        lengths = state.packing.lengths
        places = state.packing.starts[:, None] + np.minimum(np.arange(lengths.max()), lengths[:, None] - 1)
        return state.x.float()[state.packing.tensor(places)], state.packing.tensor(lengths)

    def classify(self, state: State) -> Tensor:
        if self.tagger:
            return self.tagger(self.tokens(state)[0])
        assert self.classifier
        return self.classifier(state.x[state.packing.offsets].float())

    def select(self, state: State, rows: Tensor) -> State:
        packing, tokens = state.packing.select(rows.numpy(force=True))
        return State(state.x.index_select(0, tokens), packing, state.depth)

    def merge(self, states: Sequence[State]) -> State:
        lengths = np.concatenate([each.packing.lengths for each in states])
        splits = [each.packing.splits for each in states if each.packing.splits is not None]
        packing = Packing(lengths, states[0].x.device, np.concatenate(splits) if splits else None)
        return State(torch.cat([each.x for each in states]), packing, states[0].depth)
