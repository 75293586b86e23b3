"""The shape of a looped Transformer. The defaults are the paper's."""

from typing import Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from haltwise.settings import Settings


class ModelSettings(Settings):
    loops: int = Field(6, ge=1, le=256)
    layers: int = Field(4, ge=1, le=256)
    heads: int = Field(4, ge=1)
    width: int = Field(512, ge=2, le=16_384)
    inner: int | None = Field(None, ge=1, le=65_536)  # the MLP's width; four times `width` if not given
    mlp: Literal["gelu", "swiglu"] = "gelu"
    positions: Literal["learned", "rope"] = "learned"
    block: int = Field(32, ge=1, le=65_536)  # the longest input, in tokens
    rope_base: PositiveFloat = 10_000.0
    bias: bool = True
    tied: bool = True  # whether the head is the embedding of the answers
    inject: bool = False  # whether the embedding is added again before each later loop
    norm_between: bool = False  # whether the next loop starts from the normed state
    embedding_std: PositiveFloat = 0.02
    weight_std: PositiveFloat = 0.02

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"the width, {self.width}, must be a multiple of the heads, {self.heads}")
        if self.positions == "rope" and self.width // self.heads % 2:
            raise ValueError(
                f"rope turns pairs, so width / heads must be even, not {self.width // self.heads}"
            )
        return self

    @property
    def inner_width(self) -> int:
        return self.inner or 4 * self.width
