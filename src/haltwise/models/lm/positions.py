"""An Ouro that reads whole windows of text, and in which a frozen token costs nothing."""

from torch import Tensor

from haltwise.models.lm.attention import CausalAttention, Rotation
from haltwise.models.lm.ouro import Ouro
from haltwise.models.tokens import Active, FreezingModel, State


class PositionOuro(FreezingModel):
    """Later tokens read the keys and values of a frozen one's last loop, as they do in generation."""

    def __init__(self, ouro: Ouro) -> None:
        super().__init__()
        self.ouro = ouro
        self.layers = ouro.model.layers
        self.gate = ouro.model.early_exit_gate
        self.loops = ouro.loops
        self.classes = len(ouro.embeddings)
        self.logits_cost = ouro.head_cost

    def embed(self, tokens: Tensor) -> State:
        ouro = self.ouro
        x = ouro.embed(tokens, CausalAttention(ouro.rotary, tokens, ouro.embeddings.dtype))
        names = (f"{part}{index}" for index in range(len(self.layers)) for part in ("keys", "values"))
        return {"x": x} | {name: x.new_zeros(*tokens.shape, *ouro.kv_shape) for name in names}

    def loop(self, state: State, loop: int) -> State:
        active = Active(state["running"])
        backend = _ActiveAttention(self.ouro, active, state)
        # Every loop uses the first one's cache.
        x = self.ouro.loop(active.take(state["x"])[None], 1, backend)[0]
        return backend.caches | self.updated(state, active, x)

    def hidden(self, x: Tensor) -> Tensor:
        return self.ouro.hidden(x)

    def head(self, x: Tensor) -> Tensor:
        return self.ouro.head(self.hidden(x))


class _ActiveAttention:
    """The attention backend for packed tokens [1, M, ...], which write over their own keys and values."""

    def __init__(self, ouro: Ouro, active: Active, state: State) -> None:
        self.active = active
        self.state = state
        self.positions = active.positions[None]
        self.rotate = Rotation(ouro.rotary, self.positions, ouro.embeddings.dtype)
        self.caches: State = {}

    def attend(
        self, cache_index: int, queries: Tensor, keys: Tensor, values: Tensor, window: int | None = None
    ) -> Tensor:
        new = {f"keys{cache_index}": keys[0], f"values{cache_index}": values[0]}
        written = {name: self.active.put(self.state[name], each) for name, each in new.items()}
        self.caches |= written
        return self.active.attend(queries[0], *written.values())[None]
