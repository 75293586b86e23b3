"""The model families that a recipe can name as model.name, and a base class for a new family's network."""

from abc import abstractmethod
from collections.abc import Collection, Sequence
from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from haltwise.core.losses import Gate, GateKind
from haltwise.core.protocols import LoopedModel, at_targets
from haltwise.models.encoder.exits import Heads
from haltwise.models.options import CandidateOptions
from haltwise.models.tokens import PaddedBatch, TokenModel
from haltwise.models.transformer.live import LiveTransformer
from haltwise.models.transformer.network import LoopedTransformer, ModelSettings
from haltwise.models.transformer.positions import PositionTransformer
from haltwise.utils.config import Registry, Settings
from haltwise.utils.devices import compiled
from haltwise.utils.errors import InputError


class ModelFamily(Settings):
    """A recipe's [model] table: the settings of one architecture."""

    packs_sequences: ClassVar[bool] = False  # whether a training row may hold several sequences
    method: ClassVar[str] = ""  # its name as a way to adapt depth, where a study compares it with objectives
    reads_signals: ClassVar[bool] = True  # false where a depth cannot be chosen on the way

    name: str
    """Chooses the family of models."""
    loops: int = Field(6, ge=1, le=256)
    """T, the full depth."""
    layers: int = Field(1, ge=1, le=256)
    """The layers in the block that is looped."""
    width: int = Field(64, ge=2, le=16_384)
    """The size of a hidden state."""
    block: int = Field(32, ge=1, le=65_536)
    """The longest input, in tokens."""

    @property
    def size(self) -> tuple[Any, ...]:
        """What models must share to be compared in one table."""
        return self.name, self.loops, self.layers, self.width

    @property
    def step_name(self) -> str:
        """What a depth counts."""
        return "loop"

    @property
    def shares_loops(self) -> bool:
        """Whether every loop has the same weights."""
        return self.step_name == "loop" and not self.method

    @abstractmethod
    def build(self, *, vocabulary: int, classes: int, gate: GateKind | None) -> Any:
        """A new network, which is `Trainable`. The first `classes` of the tokens are the possible answers."""

    def for_inference(self, network: Any, dtype: torch.dtype, *, compile: bool = False) -> LoopedModel:
        """A trained network as a LoopedModel whose inputs are `Examples`."""
        if compile:
            raise InputError(f"compile does not apply to the model {self.name}; leave it out")
        return network.eval().requires_grad_(False).to(dtype)

    def for_each_token(self, network: Any) -> TokenModel:
        """The network as it is trained and run where every token has an answer."""
        if not isinstance(network, TokenModel):
            raise InputError(
                f'the model {self.name} answers only at the last token; set task.targets = "all"'
            )
        return network


class Transformer(ModelSettings, ModelFamily):
    """The looped Transformer, which is the default family."""

    packs_sequences: ClassVar[bool] = True

    name: str = "transformer"

    def build(self, *, vocabulary: int, classes: int, gate: GateKind | None) -> LoopedTransformer:
        return LoopedTransformer(self, vocabulary=vocabulary, classes=classes, gate=gate)

    def for_inference(self, network: Any, dtype: torch.dtype, *, compile: bool = False) -> LoopedModel:
        return LiveTransformer(network, dtype, compile=compile)

    def for_each_token(self, network: Any) -> TokenModel:
        return PositionTransformer(network)


class Pretrained(CandidateOptions, ModelFamily):
    """A pretrained encoder, which is fine-tuned to classify texts. Its checkpoint decides its sizes."""

    name: str = "encoder"
    source: str
    """A hub name or a folder. Its checkpoint decides `layers` and `width`."""
    revision: str | None = None
    """The branch, tag or commit of a hub name."""
    heads: Heads = "shared"
    """Whether one classification head is `shared`, or there is one for `each` depth."""
    head_width: int = Field(0, ge=0, le=2**14)
    """The width of a hidden layer in each new head; 0 makes them linear."""
    classifier: bool = False
    """Whether a new last head is the family's own, which transformers can run."""
    frozen: bool = False
    """Whether only the new heads and the gate are trained."""
    new_head: bool | None = None
    """True replaces the checkpoint's own head, and false keeps it though the classes have other names or
    another order. Otherwise it is kept if they are the same."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """The dropout after the embeddings, the attention and the MLP."""
    looped: bool = True
    """Whether the layers are shared. The checkpoint decides this."""

    @property
    def size(self) -> tuple[Any, ...]:
        return (self.source,)

    @property
    def step_name(self) -> str:
        return "loop" if self.looped else "layer"

    def build(self, *, vocabulary: int, classes: int, gate: GateKind | None) -> Any:
        raise InputError('an encoder is fine-tuned on texts; set task.name = "classification"')


class PretrainedDecoder(ModelFamily):
    """A pretrained Llama-style model, which stays frozen while a lens is trained for each of its exits."""

    name: str = "decoder"
    source: str
    revision: str | None = None
    exits: tuple[int, ...] | None = None
    """The layers after which it may exit; by default six, evenly spaced."""

    @property
    def size(self) -> tuple[Any, ...]:
        return self.source, self.exits

    @property
    def shares_loops(self) -> bool:
        return False

    def build(self, *, vocabulary: int, classes: int, gate: GateKind | None) -> Any:
        raise InputError('a language model is fine-tuned on text; set task.name = "text"')


class OwnModel(ModelFamily):
    """The user's own `LoopedModel`. Its function decides all but its number of loops."""

    name: str = "own"
    source: str
    """`FILE.py:NAME` or `module:NAME`: a function of no arguments that returns your module."""

    @property
    def size(self) -> tuple[Any, ...]:
        return self.source, self.loops

    def build(self, *, vocabulary: int, classes: int, gate: GateKind | None) -> Any:
        raise InputError('your own model trains on your own data; set task.name = "arrays"')


MODELS = Registry[ModelFamily](
    "name", [Transformer, Pretrained, PretrainedDecoder, OwnModel], default="transformer"
)
AnyModel = Annotated[ModelFamily, MODELS]

SequenceState = tuple[Tensor, Tensor]  # activations [N, L, D], and each row's last position [N]


class SequenceNetwork(nn.Module):
    """A network that is `Trainable` and a `LoopedModel`, given its block: a causal map on [N, L, D].

    Rows are padded on the right, and a sequence's answer is read at its last token.
    """

    def __init__(
        self, block: nn.Module, settings: ModelFamily, *, vocabulary: int, classes: int, gate: GateKind | None
    ) -> None:
        super().__init__()
        width = settings.width
        self.loops = settings.loops
        self.layers = block
        self.embedding = nn.Embedding(vocabulary, width)
        self.norm = nn.LayerNorm(width)
        self.unembedding = nn.Linear(width, classes)
        self.gate = Gate(gate, width, width) if gate else None

    def head(self, hidden: Tensor) -> Tensor:
        return self.unembedding(hidden)

    def compile_loop(self) -> None:
        self.layers.forward = compiled(self.layers.forward, dynamic=False)

    def unroll(
        self, tokens: Tensor, positions: Tensor, target_indices: Tensor, rows: Sequence[int] = ()
    ) -> Tensor:
        x = self.embedding(tokens)
        states = []
        for count in rows or [len(x)] * self.loops:
            x = self.layers(x[:count])
            states.append(at_targets(x, target_indices))
        return self.norm(torch.stack(states, 1))

    def start(self, inputs: PaddedBatch) -> SequenceState:
        device = self.embedding.weight.device
        tokens = torch.as_tensor(inputs.tokens[:, : inputs.lengths.max()], device=device)
        return self.embedding(tokens), torch.as_tensor(inputs.lengths - 1, device=device)

    def step(self, state: SequenceState, loop: int) -> SequenceState:
        return self.layers(state[0]), state[1]

    def observe(self, state: SequenceState, fields: Collection[str]) -> dict[str, Tensor]:
        x, last = state
        hidden = self.norm(x[torch.arange(len(x)), last])
        seen = {"hidden": hidden, "logits": self.head(hidden)}
        return seen if self.gate is None else seen | {"gate_logits": self.gate(hidden)}

    def select(self, state: SequenceState, rows: Tensor) -> SequenceState:
        return state[0][rows], state[1][rows]
