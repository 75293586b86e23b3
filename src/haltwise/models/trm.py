"""The Tiny Recursive Model and the Hierarchical Reasoning Model, which solve puzzles, as one `LoopedModel`.

Both refine a high and a low state, and one of their outer steps is a loop here. HRM has a stack of layers for
each level, and TRM uses one for both. Tensors keep the names of the authors' checkpoints.
"""

import math
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import torch
import torch.nn.functional as F
import yaml
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

from haltwise.models import hub
from haltwise.models.weights import index_tensors, load_state
from haltwise.utils.devices import on_meta_device
from haltwise.utils.errors import InputError, error_context
from haltwise.utils.storage import Json, read_text

CONFIG = "all_config.yaml"
NAMES = {"TinyRecursiveReasoningModel_ACTV1": "trm", "HierarchicalReasoningModel_ACTV1": "hrm"}
SUDOKU = ("_", *"0123456789")  # the tokens' names: padding, a blank, and the digits
CONVERT = (
    "import torch, safetensors.torch as s; "
    "s.save_file(torch.load('{}', 'cpu', weights_only=True), 'model.safetensors')"
)


class Config(hub.Config):
    """The `arch` table of all_config.yaml."""

    ignored_keys = ("forward_dtype", "halt_exploration_prob")

    name: Literal["trm", "hrm"]
    halt_max_steps: hub.Count
    H_cycles: hub.Count
    L_cycles: hub.Count
    H_layers: NonNegativeInt = 0
    L_layers: hub.Count
    hidden_size: PositiveInt
    num_heads: PositiveInt
    expansion: PositiveFloat
    pos_encodings: Literal["rope", "learned", "none"] = "rope"
    puzzle_emb_ndim: NonNegativeInt = 0
    puzzle_emb_len: NonNegativeInt = 16
    mlp_t: bool = False
    no_ACT_continue: bool = True  # noqa: N815
    loss: Literal["stablemax_cross_entropy", "softmax_cross_entropy"] = "stablemax_cross_entropy"
    rms_norm_eps: PositiveFloat = 1e-5
    rope_theta: PositiveFloat = 10_000.0

    @classmethod
    def read(cls, path: Path) -> Self:
        text = read_text(path)
        with error_context(path):
            try:
                stored = yaml.safe_load(text)
            except (yaml.YAMLError, RecursionError) as error:
                raise InputError(f"is not plain YAML ({' '.join(str(error).split())})") from None
            if not isinstance(stored, dict) or not isinstance(stored.get("arch"), dict):
                raise InputError("has no table called arch")
            return cls.from_json({str(key): value for key, value in stored["arch"].items()})

    @classmethod
    def standardise(cls, stored: Json) -> Json:
        if (name := NAMES.get(str(stored.get("name")).rpartition("@")[2])) is None:
            raise InputError(
                f"the model {stored.get('name')!r} is not implemented, only {' and '.join(NAMES)}"
            )
        loss = stored.get("loss")
        values = stored | {"name": name, "loss": loss.get("loss_type") if isinstance(loss, dict) else loss}
        if name == "hrm":
            values |= {"puzzle_emb_len": 0, "mlp_t": False, "no_ACT_continue": False}
        if isinstance(width := values.get("puzzle_emb_ndim"), str) and width == "${.hidden_size}":
            values["puzzle_emb_ndim"] = values.get("hidden_size")
        return values

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.hidden_size % (2 * self.num_heads):
            raise ValueError("hidden_size must be a multiple of twice num_heads")
        return self

    @property
    def prefix(self) -> int:
        """The positions before the tokens, which hold the puzzle's own embedding."""
        return self.puzzle_emb_ndim and (self.puzzle_emb_len or -(-self.puzzle_emb_ndim // self.hidden_size))


class SwiGLU(nn.Module):
    def __init__(self, width: int, expansion: float) -> None:
        super().__init__()
        inner = -(-round(expansion * width * 2 / 3) // 256) * 256
        self.gate_up_proj = nn.Linear(width, 2 * inner, bias=False)
        self.down_proj = nn.Linear(inner, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up_proj(x).chunk(2, -1)
        return self.down_proj(F.silu(gate) * up)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv_proj = nn.Linear(width, 3 * width, bias=False)
        self.o_proj = nn.Linear(width, width, bias=False)

    def forward(self, x: Tensor, rotation: tuple[Tensor, Tensor] | None) -> Tensor:
        q, k, v = self.qkv_proj(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if rotation:
            cos, signed_sin = rotation
            q, k = (
                (each * cos + each.roll(each.shape[-1] // 2, -1) * signed_sin).to(v.dtype) for each in (q, k)
            )
        return self.o_proj(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


class Layer(nn.Module):
    """Attention, or with `mlp_t` an MLP across positions, and then an MLP. Each is followed by a norm."""

    def __init__(self, config: Config, positions: int) -> None:
        super().__init__()
        self.mlp_t = SwiGLU(positions, config.expansion) if config.mlp_t else None
        self.self_attn = None if config.mlp_t else Attention(config.hidden_size, config.num_heads)
        self.mlp = SwiGLU(config.hidden_size, config.expansion)
        self.eps = config.rms_norm_eps

    def forward(self, x: Tensor, rotation: tuple[Tensor, Tensor] | None) -> Tensor:
        if self.mlp_t:
            x = self._norm(x.mT + self.mlp_t(x.mT)).mT
        elif self.self_attn:
            x = self._norm(x + self.self_attn(x, rotation))
        return self._norm(x + self.mlp(x))

    def _norm(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], eps=self.eps)


class State(NamedTuple):
    """Each is [N, prefix + P, D]."""

    embedded: Tensor
    high: Tensor
    low: Tensor


class RecursiveModel(nn.Module):
    """Its inputs are whole numbers [N, 1 + P]: a puzzle's identifier, and then its tokens."""

    H_init: Tensor
    L_init: Tensor

    def __init__(self, config: Config, *, vocabulary: int, identifiers: int, positions: int | None) -> None:
        """`positions` is P, where the weights fix it."""
        super().__init__()
        width = config.hidden_size
        length = config.prefix + (positions or 0)
        self.config = config
        self.loops = config.halt_max_steps
        self.positions = positions
        self.identifiers = identifiers
        self.class_names = SUDOKU if vocabulary == len(SUDOKU) else None
        self.embed_tokens = nn.Embedding(vocabulary, width)
        self.puzzle_emb = nn.Embedding(identifiers, config.puzzle_emb_ndim) if config.prefix else None
        self.embed_pos = nn.Embedding(length, width) if config.pos_encodings == "learned" else None
        self.L_level = nn.ModuleList(Layer(config, length) for _ in range(config.L_layers))
        self.H_level = nn.ModuleList(
            Layer(config, length) for _ in range(config.H_layers * (config.name == "hrm"))
        )
        self.lm_head = nn.Linear(width, vocabulary, bias=False)
        self.q_head = nn.Linear(width, 2)
        for name in ("H_init", "L_init"):
            self.register_buffer(name, torch.randn(width))

    def start(self, inputs: Any) -> State:
        inputs = torch.as_tensor(inputs, device=self.H_init.device).long()
        width = self.config.hidden_size
        x = self.embed_tokens(inputs[:, 1:])
        if self.puzzle_emb:
            own = F.pad(
                self.puzzle_emb(inputs[:, 0]), (0, self.config.prefix * width - self.config.puzzle_emb_ndim)
            )
            x = torch.cat([own.unflatten(1, (-1, width)), x], 1)
        if self.embed_pos:
            x = (x + self.embed_pos.weight) / math.sqrt(2)
        return State(math.sqrt(width) * x, self.H_init.expand_as(x), self.L_init.expand_as(x))

    def step(self, state: State, loop: int) -> State:
        (x, high, low) = state
        config = self.config
        rotation = self._rotation(x) if config.pos_encodings == "rope" else None

        def level(layers: nn.ModuleList, z: Tensor) -> Tensor:
            for layer in layers:
                z = layer(z, rotation)
            return z

        for _ in range(config.H_cycles):
            injected = high + x
            for _ in range(config.L_cycles):
                low = level(self.L_level, low + injected)
            high = level(self.H_level if config.name == "hrm" else self.L_level, high + low)
        return State(x, high, low)

    def observe(self, state: State, fields: Collection[str]) -> dict[str, Tensor]:
        """The gate's logit is positive where the authors' rule would halt."""
        hidden = state.high[:, self.config.prefix :]
        seen = {"hidden": hidden}
        if "logits" in fields:
            z = self.lm_head(hidden).float()
            # Stablemax is the softmax of log s(z), where s(z) is 1 + z, or 1 / (1 - z) below 0.
            is_stable = self.config.loss == "stablemax_cross_entropy"
            seen["logits"] = z.clamp(min=0).log1p() - (-z).clamp(min=0).log1p() if is_stable else z
        if "gate_logits" in fields:
            halt, go_on = self.q_head(state.high[:, 0]).float().unbind(1)
            seen["gate_logits"] = halt if self.config.no_ACT_continue else halt - go_on
        return seen

    def select(self, state: State, rows: Tensor) -> State:
        return State(*(each[rows] for each in state))

    def merge(self, states: Sequence[State]) -> State:
        return State(*map(torch.cat, zip(*states, strict=True)))

    def _rotation(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """RoPE's cosines, and its sines with the first half negated: [positions, head size] each."""
        half = self.config.hidden_size // self.config.num_heads // 2
        frequencies = self.config.rope_theta ** -(torch.arange(half, device=x.device) / half)
        angles = torch.arange(x.shape[1], device=x.device)[:, None] * frequencies
        return angles.cos().repeat(1, 2), torch.cat([-angles.sin(), angles.sin()], 1)


def read_checkpoint(folder: Path) -> RecursiveModel:
    """Load it on the CPU in float32. The sizes that its config lacks come from its tensors."""
    config = Config.read(folder / CONFIG)
    file = folder / hub.WEIGHTS
    if not file.is_file():
        steps = [int(path.name[5:]) for path in folder.glob("step_*") if path.name[5:].isdecimal()]
        pickled = f"step_{max(steps)}" if steps else "checkpoint"
        raise InputError(
            f"{folder}: has no {hub.WEIGHTS}, and haltwise never opens a pickle. If you trust yours, "
            f'convert it in that folder with: python -c "{CONVERT.format(pickled)}"'
        )
    tensors = index_tensors([file], _own_name)
    with error_context(file):
        sizes = {name: each.shape for name, each in tensors.items() if len(each.shape) == 2}
        fixed = sizes.get("embed_pos.weight") or sizes.get("L_level.0.mlp_t.down_proj.weight")
        with on_meta_device():
            model = RecursiveModel(
                config,
                vocabulary=sizes.get("lm_head.weight", [1])[0],
                identifiers=sizes.get("puzzle_emb.weight", [1])[0],
                positions=fixed[0] - config.prefix if fixed else None,
            )
    load_state(model, tensors, folder / CONFIG)
    return model.eval()


def _own_name(stored: str) -> str:
    name = re.sub(r"^(_orig_mod\.)?model\.inner\.", "", stored).replace(".layers.", ".")
    return re.sub(r"\.(embedding_weight|weights)$", ".weight", name)
