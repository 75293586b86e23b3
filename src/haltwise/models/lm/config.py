"""The options of a config.json. One that could change the arithmetic is either implemented or refused."""

import json
import re
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, get_args, get_origin

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from haltwise.utils.config import Settings
from haltwise.utils.errors import InputError
from haltwise.utils.storage import read_text

MAX_LOOPS = 1024
Count = Annotated[int, Field(ge=1, le=MAX_LOOPS)]  # of layers or loops

# Bookkeeping, training settings and decoding defaults, which no forward pass reads.
_IGNORED_KEYS = re.compile(
    r"_.*|.*_token_id|.*_version|.*dropout|(torch_)?dtype|architectures|auto_map|model_type|use_cache"
    r"|initializer_range|pretraining_tp|is_llama_config|transformers\.js_config|unsloth_.*|output_.*"
    r"|return_dict.*|id2label|label2id|gradient_checkpointing|tokenizer_class|do_sample|temperature"
    r"|top_[kp]|max_(sequence_)?length"
)


def read_object(path: Path) -> dict[str, Any]:
    """Read one of a checkpoint's JSON files, which must hold an object."""
    try:
        content = json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path}: truncated, or not JSON ({error})") from None
    if not isinstance(content, dict):
        raise InputError(f"{path}: must hold a JSON object")
    return content


class Config(Settings):
    """The base of the families' configs. A `Literal` field lists the values that are implemented."""

    ignored_keys: ClassVar[tuple[str, ...]] = ()  # the family's own keys that no forward pass reads

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        values = {}
        for key, value in cls.standardise(stored).items():
            field = cls.model_fields.get(key)
            if value is None or (field is None and (key in cls.ignored_keys or _IGNORED_KEYS.fullmatch(key))):
                continue
            if field is None:
                raise InputError(
                    f"the option {key} = {value!r:.80} is not implemented; if it does not change the "
                    "model's arithmetic, remove it from a copy of the checkpoint"
                )
            if get_origin(field.annotation) is Literal and value not in get_args(field.annotation):
                raise InputError(f"{key} = {value!r:.80} is not implemented, only {field.default!r}")
            values[key] = value
        return cls.parse(values)

    @classmethod
    def standardise(cls, stored: dict[str, Any]) -> dict[str, Any]:
        """Rewrite the stored options under the names and in the form of this class's fields."""
        return stored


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
        # transformers 5 keeps all that concerns RoPE in rope_parameters.
        rope = stored.pop("rope_parameters", None) or stored.get("rope_scaling")
        if isinstance(rope, dict):
            rope = dict(rope)
            stored |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
            kind = rope.pop("rope_type", rope.pop("type", "default"))
            if kind not in ("default", "linear", "llama3"):
                raise InputError(f"RoPE scaling of type {kind!r} is not implemented, only linear and llama3")
            rope = None if kind == "default" and not rope else {"rope_type": kind, **rope}
        return stored | {"rope_scaling": rope}
