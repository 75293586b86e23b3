"""The base of causal models that answer at every token, and that work only on the tokens which still run."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from haltwise.utils.errors import log

# Tensors whose first axis is the rows. All have "x" [N, P, ...], the tokens' states; "mask" [N, P], the real
# tokens; "running" [N, P], those that are not frozen; and "work" [N].
State = dict[str, Tensor]


class PaddedBatch(Protocol):
    @property
    def tokens(self) -> NDArray: ...  # [N, L], padded at the end
    @property
    def lengths(self) -> NDArray[np.int64]: ...


class Active:
    """The M tokens that a mask [N, P] keeps, packed as [M, ...] so that the others cost nothing."""

    def __init__(self, mask: Tensor) -> None:
        self.mask = mask
        self.rows, self.positions = mask.nonzero(as_tuple=True)

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, whole: Tensor) -> Tensor:
        """[N, P, ...] to [M, ...]."""
        return whole.flatten(0, 1).index_select(0, self._places)

    def put(self, whole: Tensor, packed: Tensor) -> Tensor:
        """`whole` with these tokens' new values. Without gradients, it is changed in place."""
        copy = Tensor.index_copy if torch.is_grad_enabled() else Tensor.index_copy_
        return copy(whole.flatten(0, 1), 0, self._places, packed.to(whole.dtype)).view_as(whole)

    def to_rows(self, packed: Tensor) -> Tensor:
        """[M, ...] to [N, S, ...], in which each row's tokens come first, and zeros after them."""
        slots, most = self._slots
        rows = packed.new_zeros(len(self.mask) * most, *packed.shape[1:])
        return rows.index_copy_(0, slots, packed).unflatten(0, (-1, most))

    def from_rows(self, rows: Tensor) -> Tensor:
        return rows.flatten(0, 1).index_select(0, self._slots[0])

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Causal attention of these tokens [M, heads, size] to all tokens [N, P, heads, size]."""
        reach = int(self.positions.max()) + 1
        visible = torch.arange(reach, device=keys.device) <= self.to_rows(self.positions)[:, None, :, None]
        parts = (each.transpose(1, 2) for each in (self.to_rows(queries), keys[:, :reach], values[:, :reach]))
        q, k, v = (each.to(queries.dtype) for each in parts)
        attended = F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=q.shape[1] != k.shape[1])
        return self.from_rows(attended.transpose(1, 2))

    @cached_property
    def _places(self) -> Tensor:
        return self.rows * self.mask.shape[1] + self.positions

    @cached_property
    def _slots(self) -> tuple[Tensor, int]:
        ranks = self.take(self.mask.cumsum(1)) - 1
        most = int(ranks.max()) + 1
        return self.rows * most + ranks, most


class TokenModel(nn.Module, ABC):
    """A `LoopedModel` with an answer at each token. A subclass gives `embed`, `loop`, `hidden` and `head`."""

    loops: int
    classes: int
    layers: Any  # the module whose matrices Muon trains
    gate: Any  # a module from hidden states to exit logits, or None
    precision = torch.float32  # of its matrix products

    @abstractmethod
    def embed(self, tokens: Tensor) -> State:
        """The "x" of tokens [N, P], and all else that its loops keep in the state."""

    @abstractmethod
    def loop(self, state: State, loop: int) -> State:
        """The entries that this loop changes. It goes through `updated`."""

    @abstractmethod
    def hidden(self, x: Tensor) -> Tensor:
        """What the gate and the readouts read of some tokens' states."""

    @abstractmethod
    def head(self, x: Tensor) -> Tensor:
        """The logits of some tokens' states."""

    def updated(self, state: State, active: Active, x: Tensor) -> State:
        """The entries once the `active` tokens have the states `x`, at one loop's work for each."""
        return {
            "x": active.put(state["x"], x),
            "unread": state["unread"] | active.mask,
            "work": state["work"] + share(active.mask, state),
        }

    def start(self, inputs: PaddedBatch) -> State:
        device = next(self.parameters()).device
        tokens = torch.as_tensor(inputs.tokens, dtype=torch.long, device=device)
        mask = torch.as_tensor(np.arange(tokens.shape[1]) < inputs.lengths[:, None], device=device)
        logits = torch.zeros(*mask.shape, self.classes, device=device)
        work = torch.zeros(len(mask), device=device)
        shared = {"mask": mask, "running": mask, "unread": mask, "logits": logits, "work": work}
        return shared | self.embed(tokens)

    def step(self, state: State, loop: int) -> State:
        if not state["running"].any():
            return state
        if self.precision == torch.float32:
            return state | self.loop(state, loop)
        with torch.autocast(state["x"].device.type, self.precision):
            return state | self.loop(state, loop)

    def observe(self, state: State, fields: Collection[str]) -> dict[str, Tensor]:
        seen: State = {name: state[name] for name in ("mask", "work", "extra_loss") if name in state}
        if "logits" in fields:
            unread = Active(state["unread"])  # the head reads only the tokens that have changed
            state["logits"] = seen["logits"] = unread.put(state["logits"], self.head(unread.take(state["x"])))
            state["unread"] = torch.zeros_like(unread.mask)
        if "hidden" in fields:
            seen["hidden"] = self.hidden(state["x"])
        if "gate_logits" in fields and self.gate is not None:
            seen["gate_logits"] = self.gate(self.hidden(state["x"])).view(state["mask"].shape)
        return seen

    def select(self, state: State, rows: Tensor) -> State:
        return {name: each.index_select(0, rows) for name, each in state.items()}

    def merge(self, states: Sequence[State]) -> State:
        return {name: torch.cat([state[name] for state in states]) for name in states[0]}

    def lengths(self, inputs: PaddedBatch) -> NDArray[np.int64]:
        return inputs.lengths

    def compile_loop(self) -> None:
        log.info("a model whose tokens stop apart has new shapes at every step, so it is not compiled")


class FreezingModel(TokenModel):
    """One whose `loop` runs only the state's "running" tokens."""

    def freeze_positions(self, state: State, mask: Tensor) -> State:
        return state | {"running": state["running"] & ~mask}


def share(tokens: Tensor, state: State) -> Tensor:
    """[N]: the fraction of each row's tokens that a mask keeps."""
    return tokens.sum(1) / state["mask"].sum(1)
