"""The options of a decoder's config.json that Ouro and Llama share."""

from typing import Any, Literal, Self

from pydantic import PositiveFloat, PositiveInt, model_validator

from haltwise.models.hub import Config, Count
from haltwise.utils.config import Settings
from haltwise.utils.errors import InputError


class RopeScaling(Settings):
    rope_type: Literal["linear", "llama3"]
    factor: PositiveFloat
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    original_max_position_embeddings: PositiveInt = 8192


class DecoderConfig(Config):
    """The options that Ouro and Llama share, under the names that transformers gives them."""

    ignored_keys = ("max_window_layers",)

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: Count
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    max_position_embeddings: PositiveInt = 2048
    rms_norm_eps: PositiveFloat = 1e-6
    rope_theta: PositiveFloat = 10_000.0
    rope_scaling: RopeScaling | None = None
    tie_word_embeddings: bool = False
    hidden_act: Literal["silu"] = "silu"
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False
    rope_interleaved: Literal[False] = False
    use_sliding_window: Literal[False] = False
    partial_rotary_factor: Literal[1] = 1

    @property
    def key_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.num_attention_heads % self.key_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        if self.head_size % 2 or not self.head_size:
            raise ValueError(f"RoPE needs heads of even size, not {self.head_size}")
        return self

    @classmethod
    def standardise(cls, stored: dict[str, Any]) -> dict[str, Any]:
        stored = dict(stored)
        kinds = stored.get("layer_types")
        if isinstance(kinds, list) and all(kind == "full_attention" for kind in kinds):
            del stored["layer_types"]
        if stored.get("use_sliding_window") is False:
            stored.pop("sliding_window", None)
        # transformers 5 keeps all that concerns RoPE in rope_parameters, and transformers 4 never reads that.
        newer = stored.pop("rope_parameters", None)
        older = stored.get("rope_scaling")
        if newer and older and _rope(newer)["rope_scaling"] != _rope(older)["rope_scaling"]:
            raise InputError(
                "rope_scaling and rope_parameters disagree, and versions of transformers read that "
                "differently; put the scaling in rope_parameters, and remove rope_scaling"
            )
        return stored | _rope(newer or older)


def _rope(stored: Any) -> dict[str, Any]:
    """The options of the config that a table of RoPE's parameters stands for."""
    if not isinstance(stored, dict):
        return {"rope_scaling": stored}
    rope = dict(stored)
    options = {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    kind = rope.pop("rope_type", rope.pop("type", "default"))
    if kind not in ("default", "linear", "llama3"):
        raise InputError(f"RoPE scaling of type {kind!r} is not implemented, only linear and llama3")
    return options | {"rope_scaling": None if kind == "default" and not rope else {"rope_type": kind, **rope}}
