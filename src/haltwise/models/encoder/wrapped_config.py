"""The config of an encoder that transformers runs, and its model's loading. No code of its own is run."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch

from haltwise.core.tasks import ENCODER_TASKS, EncoderTask
from haltwise.models.encoder.wrapped import WrappedEncoder, head_layers
from haltwise.models.hub import MAX_LOOPS
from haltwise.utils.errors import InputError
from haltwise.utils.storage import Json, PathLike, temporary_folder_beside

# These could name code or other weights, or only say how an earlier program ran the model.
_UNREAD = (
    *("auto_map", "transformers_weights", "reference_compile", "torch_dtype", "dtype", "torchscript"),
    *("attn_implementation", "_attn_implementation", "_attn_implementation_internal"),
    *("output_attentions", "output_hidden_states", "return_dict", "_name_or_path", "transformers_version"),
)
_OF_THE_HEAD = ("architectures", "id2label", "label2id", "problem_type")


def can_wrap(model_type: object) -> bool:
    """Whether transformers has this as an encoder: a model for masked words that can also classify."""
    from transformers.models.auto import modeling_auto as auto  # slow to import

    return (
        isinstance(model_type, str)
        and model_type in auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
        and model_type in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
        and model_type not in auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
    )


@dataclass(frozen=True)
class WrappedConfig:
    """It has those of `EncoderConfig`'s members that say nothing of the arithmetic."""

    stored: Json

    is_looped = False
    num_hidden_groups = None
    inner_group_num = 1

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        if stored.get("quantization_config"):
            raise InputError("quantised weights are not implemented; use the original")
        made = cls({key: value for key, value in stored.items() if key not in _UNREAD})
        if not 1 <= made.num_hidden_layers <= MAX_LOOPS:
            raise InputError(f"num_hidden_layers must be from 1 to {MAX_LOOPS}")
        return made

    @property
    def num_hidden_layers(self) -> int:
        return self._size("num_hidden_layers")

    @property
    def hidden_size(self) -> int:
        return self._size("hidden_size")

    @property
    def vocab_size(self) -> int:
        return self._size("vocab_size")

    @property
    def longest(self) -> int:
        """The most tokens in a text. Some families count positions from after the padding id."""
        tables = (each for name, each in self._sketch.named_modules() if name.endswith("position_embeddings"))
        padding = getattr(next(tables, None), "padding_idx", None)
        return self._size("max_position_embeddings") - (0 if padding is None else padding + 1)

    @property
    def class_prefix(self) -> str:
        return type(self._sketch).__name__.removesuffix("ForSequenceClassification")

    @property
    def backbone_parts(self) -> list[str]:
        """The first parts of the names of its backbone's tensors, with or without a head."""
        return [self._sketch.base_model_prefix, *dict(self._sketch.base_model.named_children())]

    def head_layers(self, task: EncoderTask) -> list[str]:
        return head_layers(self._sketch_for(task) if task.reads == "tokens" else self._sketch)

    def with_depth(self, depth: int | None) -> Self:
        """This model with only its first layers."""
        layers = self.num_hidden_layers
        if depth in (None, layers):
            return self
        if not 1 <= (depth or 0) <= layers:
            raise InputError(f"this model has no loops and only {layers} layers, not {depth}")
        cut = {"layer_types": self.stored["layer_types"][:depth]} if self.stored.get("layer_types") else {}
        return replace(self, stored=self.stored | cut | {"num_hidden_layers": depth})

    def arithmetic(self) -> Json:
        """The options for a fingerprint, as they are stored, so that no version of transformers alters it."""
        return {key: value for key, value in self.stored.items() if key not in _OF_THE_HEAD}

    def load(self, folder: Path, task: EncoderTask, classes: int) -> tuple[WrappedEncoder, list[str]]:
        """The network, with its own classifier if that has `classes`; and the names of the stored weights."""
        model, stored = self.open(folder, task, classes)
        network = WrappedEncoder(model, task, has_classifier=bool(classes)).eval()
        with _in_transformers():
            network.check(self.vocab_size)
        return network, [f"model.{name}" for name in stored]

    def open(self, folder: Path, task: EncoderTask, classes: int) -> tuple[Any, list[str]]:
        """The same for transformers' model itself, in float32."""
        config = self._new_config()
        config.num_labels = classes or 2
        with _in_transformers(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # for a head that the checkpoint lacks
            model, found = _auto_class(task).from_pretrained(
                folder,
                config=config,
                use_safetensors=True,
                trust_remote_code=False,
                local_files_only=True,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        misfits = (each if isinstance(each, str) else each[0] for each in found["mismatched_keys"])
        unread = {*found["missing_keys"], *misfits}
        backbone = f"{model.base_model_prefix}."
        needed = [
            name
            for name in model.state_dict()
            if classes or (name.startswith(backbone) and not name.startswith(f"{backbone}pooler."))
        ]
        if lacking := sorted(unread.intersection(needed)):
            raise InputError(
                f"the tensor {lacking[0]} is missing, or does not fit config.json; check that the two "
                "belong together"
            )
        for name, weight in model.named_parameters():
            if not weight.isfinite().all():
                raise InputError(f"the tensor {name} has a NaN or an infinite value")
        return model.float().eval(), needed

    @cached_property
    def _config(self) -> Any:
        return self._new_config()

    @cached_property
    def _sketch(self) -> Any:
        """The family's classifier, without weights."""
        return self._sketch_for(ENCODER_TASKS["classification"])

    def _sketch_for(self, task: EncoderTask) -> Any:
        with _in_transformers(), torch.device("meta"):
            return _auto_class(task).from_config(self._new_config())

    def _new_config(self) -> Any:
        import transformers

        with _in_transformers():
            return transformers.AutoConfig.for_model(**self.arithmetic())

    def _size(self, name: str) -> int:
        size = getattr(self._config, name, None)
        if not isinstance(size, int):
            raise InputError(
                f"the model_type {self.stored['model_type']!r} is not supported: it has no {name}"
            )
        return size


def _auto_class(task: EncoderTask) -> Any:
    import transformers

    return getattr(transformers, f"AutoModel{task.architecture}")


def save_weights(network: WrappedEncoder, folder: Path) -> None:
    """Write config.json and the weights, as transformers does."""
    with _in_transformers():
        (network.model if network.has_classifier else network.model.base_model).save_pretrained(folder)


@contextmanager
def as_checkpoint(model: Any, tokenizer: Any, out: Path) -> Iterator[PathLike]:
    """A name or a folder as it is, or else a temporary folder beside `out` with a model that is loaded."""
    if isinstance(model, str | os.PathLike):
        if tokenizer is not None:
            raise InputError("tokenizer= goes with a loaded model; a name or a folder has its own")
        yield model
        return
    if not all(hasattr(each, "save_pretrained") for each in (model, tokenizer)):
        raise InputError(
            "give a name or a folder; or a model of transformers' and, as tokenizer=, its tokenizer"
        )
    with temporary_folder_beside(out) as temporary:
        folder = temporary / type(model).__name__
        with _in_transformers():
            model.save_pretrained(folder)
            tokenizer.save_pretrained(folder)
        yield folder


@contextmanager
def _in_transformers() -> Iterator[None]:
    """Reword its errors, and hide its progress bars and its advice, which are for those who call it."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    has_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (InputError, OSError):
        raise
    except Exception as error:  # each family fails in its own way
        raise InputError(
            f"transformers cannot open this model ({' '.join(str(error).split()):.300})"
        ) from None
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()
