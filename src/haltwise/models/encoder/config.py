"""The families that haltwise runs itself: their config.json files as one config, and their tensors' names."""

from dataclasses import dataclass, field, replace
from typing import Literal, Self

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from haltwise.core.tasks import EncoderTask
from haltwise.models.hub import Config, Count
from haltwise.utils.errors import InputError
from haltwise.utils.storage import Json


@dataclass(frozen=True)
class Family:
    """How transformers stores one kind of encoder."""

    name: str  # with which the names of transformers' classes begin
    layer: str  # the start of a layer's tensor names
    parts: str  # its names for q, k, v, the output, its norm, the MLP's two matrices, and its norm
    classifier: tuple[str, str]  # its two matrices; {} is the backbone's prefix
    algorithm: str  # of its usual tokenizer
    prefix: str  # of the backbone's tensors under a head
    defaults: Json = field(default_factory=dict)  # where transformers' differ from `EncoderConfig`'s
    renamed: dict[str, str] = field(default_factory=dict)  # its own names of options, by the usual ones
    unread: tuple[str, ...] = ()  # the other families' options that transformers ignores in this one


_BERT_PARTS = (
    "attention.self.query attention.self.key attention.self.value attention.output.dense "
    "attention.output.LayerNorm intermediate.dense output.dense output.LayerNorm"
)
_ROBERTA = Family(
    "Roberta",
    "encoder.layer.{group}",
    _BERT_PARTS,
    ("classifier.dense", "classifier.out_proj"),
    "BPE",
    "roberta",
    {"pad_token_id": 1},
)
# By the model_type in config.json.
ENCODER_FAMILIES = {
    "albert": Family(
        "Albert",
        "encoder.albert_layer_groups.{group}.albert_layers.{inner}",
        "attention.query attention.key attention.value attention.dense attention.LayerNorm ffn ffn_output "
        "full_layer_layer_norm",
        ("{}pooler", "classifier"),
        "Unigram",
        "albert",
        {"hidden_act": "gelu_new", "embedding_size": 128, "num_hidden_groups": 1, "inner_group_num": 1},
    ),
    "bert": Family(
        "Bert", "encoder.layer.{group}", _BERT_PARTS, ("{}pooler.dense", "classifier"), "WordPiece", "bert"
    ),
    "roberta": _ROBERTA,
    "xlm-roberta": replace(_ROBERTA, name="XLMRoberta", algorithm="Unigram"),
    "distilbert": Family(
        "DistilBert",
        "transformer.layer.{group}",
        "attention.q_lin attention.k_lin attention.v_lin attention.out_lin sa_layer_norm ffn.lin1 ffn.lin2 "
        "output_layer_norm",
        ("pre_classifier", "classifier"),
        "WordPiece",
        "distilbert",
        {"type_vocab_size": 0, "classifier_act": "relu"},
        {"hidden_size": "dim", "intermediate_size": "hidden_dim", "hidden_act": "activation"}
        | {"num_hidden_layers": "n_layers", "num_attention_heads": "n_heads"},
        (
            *("type_vocab_size", "layer_norm_eps", "hidden_act", "intermediate_size", "classifier_act"),
            *("position_embedding_type", "is_decoder", "add_cross_attention"),
        ),
    ),
}
TAGGER = "classifier"  # in every family
_LAYER_PARTS = "q_proj k_proj v_proj o_proj attention_norm up_proj down_proj mlp_norm"
_EMBEDDINGS = {
    "embeddings.words": "embeddings.word_embeddings",
    "embeddings.positions": "embeddings.position_embeddings",
    "embeddings.types": "embeddings.token_type_embeddings",
    "embeddings.norm": "embeddings.LayerNorm",
    "embeddings.projection": "encoder.embedding_hidden_mapping_in",
}
_NOT_FOR_ALL = ("embedding_size", "num_hidden_groups", "inner_group_num", "pad_token_id", "classifier_act")


class EncoderConfig(Config):
    """The options that decide an encoder's arithmetic, under the names that transformers gives BERT's."""

    model_type: str
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: Count
    num_attention_heads: PositiveInt
    max_position_embeddings: PositiveInt = 512
    type_vocab_size: NonNegativeInt = 2
    layer_norm_eps: PositiveFloat = 1e-12
    hidden_act: Literal["gelu", "gelu_new", "relu"] = "gelu"
    classifier_act: Literal["tanh", "relu"] = "tanh"
    pad_token_id: NonNegativeInt | None = None  # RoBERTa's
    embedding_size: PositiveInt | None = None  # ALBERT's, as are the next two
    num_hidden_groups: Count | None = None
    inner_group_num: Count = 1
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False
    add_cross_attention: Literal[False] = False

    @classmethod
    def standardise(cls, stored: Json) -> Json:
        """Keep the options that transformers reads for this family. It ignores any others, too."""
        family = ENCODER_FAMILIES[stored["model_type"]]
        stored = {key: value for key, value in stored.items() if key not in family.unread}
        read = [key for key in cls.model_fields if key not in _NOT_FOR_ALL or key in family.defaults]
        given = {key: stored.get(family.renamed.get(key, key), stored.get(key)) for key in read}
        return family.defaults | {key: value for key, value in given.items() if value is not None}

    @model_validator(mode="after")
    def _sizes_fit(self) -> Self:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("hidden_size must be a multiple of num_attention_heads")
        if self.groups > self.num_hidden_layers:
            raise ValueError("num_hidden_groups cannot exceed num_hidden_layers")
        return self

    @property
    def family(self) -> Family:
        return ENCODER_FAMILIES[self.model_type]

    @property
    def class_prefix(self) -> str:
        return self.family.name

    @property
    def backbone_parts(self) -> list[str]:
        """The first parts of the names of its backbone's tensors, with or without a head."""
        return [self.family.prefix, "embeddings", "encoder", "transformer"]

    def head_layers(self, task: EncoderTask) -> list[str]:
        """The names of the linear layers of its head for a task."""
        if task.reads == "tokens":
            return [TAGGER]
        return [name.format(f"{self.family.prefix}.") for name in self.family.classifier]

    @property
    def groups(self) -> int:
        """How many different blocks there are. Without sharing, each depth has its own."""
        return self.num_hidden_groups or self.num_hidden_layers

    @property
    def is_looped(self) -> bool:
        return self.groups < self.num_hidden_layers or self.num_hidden_groups == 1

    @property
    def longest(self) -> int:
        """The most tokens in a text."""
        return self.max_position_embeddings - (0 if self.pad_token_id is None else self.pad_token_id + 1)

    def layers_at(self, depth: int) -> range:
        """The layers that run at a depth, counted from 1."""
        group = int((depth - 1) / (self.num_hidden_layers / self.groups))  # rounded as transformers does
        return range(group * self.inner_group_num, (group + 1) * self.inner_group_num)

    def with_depth(self, depth: int | None) -> Self:
        """This model with another number of loops or, if it has none, with only its first layers."""
        if depth in (None, self.num_hidden_layers):
            return self
        if (self.num_hidden_groups or 1) > 1:
            raise InputError("the loops of an ALBERT with several groups of layers cannot be changed")
        if not self.is_looped and (depth or 0) > self.num_hidden_layers:
            raise InputError(f"this model has no loops and only {self.num_hidden_layers} layers, not {depth}")
        return self.parse(self.model_dump() | {"num_hidden_layers": depth})

    def arithmetic(self) -> Json:
        """The options for a fingerprint."""
        return self.model_dump(exclude_defaults=True)

    def stored_name(self, name: str, prefix: str) -> str:
        """What transformers calls one of `Encoder`'s tensors. `prefix` starts the backbone's names."""
        module, _, tensor = name.rpartition(".")
        kind, number, *part = [*module.split("."), ""]
        if kind == "embeddings":
            return f"{prefix}{_EMBEDDINGS[module]}.{tensor}"
        if kind == "tagger":
            return f"{TAGGER}.{tensor}"
        if kind == "classifier":
            return f"{self.family.classifier[int(number) > 0].format(prefix)}.{tensor}"
        group, inner = divmod(int(number), self.inner_group_num)
        theirs = self.family.parts.split()[_LAYER_PARTS.split().index(part[0])]
        return f"{prefix}{self.family.layer.format(group=group, inner=inner)}.{theirs}.{tensor}"


def is_built_in(stored: Json) -> bool:
    """Whether a config.json describes one of these families."""
    kind = stored.get("model_type")
    return isinstance(kind, str) and kind in ENCODER_FAMILIES
