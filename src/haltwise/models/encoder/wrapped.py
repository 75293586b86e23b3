"""Any encoder that transformers has, run one layer at a time by its own forward pass.

Families give their layers different arguments: masks, position biases, rotations. So no layer is called by
hand. A step runs the whole model, in which the earlier layers pass their input on, this depth's layer gets
the state in place of its input, and the next one ends the pass. The model's head is reached in the same way.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from haltwise.core.states import map_tensors
from haltwise.core.tasks import EncoderTask
from haltwise.models.encoder.exits import MOST_KEPT_TOKENS, Tokens, WithExits, padded
from haltwise.utils.errors import InputError

ROUNDING = 1e-3  # of the largest logit


class State(NamedTuple):
    """The tensors are [N, L], but for `x` [N, L, D]."""

    ids: Tensor
    mask: Tensor
    types: Tensor
    x: Tensor | None = None
    depth: int = 0


class _Reached(BaseException):
    """Ends a pass early, with the hidden states. No handler of a model's errors catches it."""


# The index of the one layer that runs, and its input. It is not the model's, which threads may share.
_PASS: ContextVar[tuple[int, Tensor | None] | None] = ContextVar("pass", default=None)


class WrappedEncoder(WithExits):
    """`model` is a classifier of transformers', which this takes over. Its head may be untrained."""

    most_padding = 1.3

    def __init__(self, model: Any, task: EncoderTask, *, has_classifier: bool) -> None:
        super().__init__(model.config.num_hidden_layers, model.config.hidden_size, task)
        self.model = model
        self.has_classifier = has_classifier
        self.output_name = head_layers(model)[-1]
        self.has_types = getattr(model.config, "type_vocab_size", 0) > 1
        self.extra_results: int | None = None  # where a layer returns a tuple, how many follow the states
        vars(self)["layers"] = _layers_of(model)  # not a child, so that its weights have only one name
        for index, layer in enumerate(self.layers):
            layer.forward = partial(self._visit, index, layer.forward)
        self.add_exits(0, None, None)

    @property
    def output_layer(self) -> nn.Linear | None:
        return self.model.get_submodule(self.output_name) if self.has_classifier else None

    def replace_classifier(self, classes: int) -> None:
        self.has_classifier = bool(classes)
        if classes:
            width = self.model.get_submodule(self.output_name).in_features
            self.model.set_submodule(self.output_name, nn.Linear(width, classes))
            self.model.config.num_labels = classes

    def start(self, inputs: Sequence[Tokens]) -> State:
        ids, mask, types = (torch.from_numpy(each).to(self.device) for each in padded(inputs).values())
        return State(ids, mask, types)

    def step(self, state: State, loop: int) -> State:
        if self.training and state.ids.numel() > MOST_KEPT_TOKENS:
            x = checkpoint(self._layer, state, loop, use_reentrant=False)
        else:
            x = self._layer(state, loop)
        return state._replace(x=x, depth=loop)

    def select(self, state: State, rows: Tensor) -> State:
        longest = int(state.mask[rows].sum(1).max())
        return map_tensors(lambda each: each[rows, :longest], state)

    def merge(self, states: Sequence[State]) -> State:
        longest = max(each.ids.shape[1] for each in states)

        def joined(parts: Sequence[Tensor]) -> Tensor:
            return torch.cat([F.pad(x, (0, 0) * (x.ndim - 2) + (0, longest - x.shape[1])) for x in parts])

        ids, mask, types, x, depths = zip(*states, strict=True)
        return State(joined(ids), joined(mask), joined(types), joined(x), depths[0])

    def mean(self, state: State) -> Tensor:
        return self._means(state, state.mask[:, None])[:, 0]

    def pair_summary(self, state: State) -> Tensor:
        ids = state.ids
        mask = state.mask
        separators = (ids == ids.gather(1, mask.sum(1, keepdim=True) - 1)).long()
        first_text = (separators.cumsum(1) == separators).long() * mask
        first_token = (mask.cumsum(1) == 1).long() * mask
        return self._means(state, torch.stack([first_token, first_text, mask - first_text], 1)).flatten(1)

    def tokens(self, state: State) -> tuple[Tensor, Tensor]:
        """Each is normalised, since a few are huge where norms come before layers."""
        assert state.x is not None
        return F.layer_norm(state.x.float(), [self.width]), state.mask.sum(1)

    def _means(self, state: State, parts: Tensor) -> Tensor:
        """[N, K, D], over the tokens that each of the masks [N, K, L] marks."""
        with torch.autocast(parts.device.type, enabled=False):
            return parts / parts.sum(2, keepdim=True).clamp(min=1) @ self.tokens(state)[0]

    def classify(self, state: State) -> Tensor:
        assert state.x is not None
        return self._run(state, (self.loops, state.x.to(self.model.dtype))).float()

    def cast(self, dtype: torch.dtype) -> None:
        for weight in self.model.parameters():  # not the buffers: rotations need their precision
            weight.data = weight.data.to(dtype)

    def compile_loop(self) -> None:
        raise InputError("train.compile does not apply to this family of encoders; leave it out")

    @torch.no_grad()
    def check(self, vocabulary: int) -> None:
        """Refuse a model whose layers, run one by one on a padded batch, do not give its own logits."""
        rng = np.random.default_rng(0)
        texts = [rng.integers((min(vocabulary, 1000), 1), size=(n, 2), dtype=np.int32) for n in (9, 4)]
        for text in texts:
            text[text[:, 0] == (self.model.config.pad_token_id or 0), 0] = vocabulary - 1
        try:
            expected = torch.cat([self._first(self._run(self.start([text]), None)) for text in texts])
            state = self.start(texts)
            for depth in range(1, self.loops + 1):
                state = self.step(state, depth)
            self.mean(state)
            error = float((self._first(self.classify(state)) - expected).abs().max() / expected.abs().max())
        except Exception as failure:  # each family fails in its own way
            raise _unsupported(self.model, f"{type(failure).__name__}: {failure!s:.200}") from None
        if not error <= ROUNDING:
            raise _unsupported(self.model, f"its logits then differ from its own by {error:.1%}")

    @staticmethod
    def _first(logits: Tensor) -> Tensor:
        """Of a tagger's, the tokens that both of the checked texts have."""
        return logits[:, :4] if logits.ndim == 3 else logits

    def _layer(self, state: State, loop: int) -> Tensor:
        try:
            self._run(state, (loop - 1, state.x))
        except _Reached as reached:
            return reached.args[0]
        raise InputError("its layers were not all run")

    def _run(self, state: State, layer: tuple[int, Tensor | None] | None) -> Tensor:
        types = {"token_type_ids": state.types} if self.has_types else {}
        token = _PASS.set(layer)
        try:
            return self.model(input_ids=state.ids, attention_mask=state.mask, **types).logits
        finally:
            _PASS.reset(token)

    def _visit(self, index: int, forward: Callable[..., Any], x: Tensor, *more: Any, **named: Any) -> Any:
        """What a layer does in place of its own `forward`."""
        current = _PASS.get()
        if current is None:
            result = forward(x, *more, **named)
            self.extra_results = len(result) - 1 if isinstance(result, tuple) else None
            return result
        running, given = current
        if index > running:  # whatever the model does between two layers has been done by now
            raise _Reached(x)
        if index < running:
            x = given if given is not None and index == running - 1 else x
            return x if self.extra_results is None else (x, *[None] * self.extra_results)
        result = forward(x if given is None else given, *more, **named)
        if index == self.loops - 1:
            raise _Reached(result if self.extra_results is None else result[0])
        return result


def head_layers(model: Any) -> list[str]:
    """The names of the linear layers that a model of transformers' adds to its backbone, in order."""
    return [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) and not name.startswith(f"{model.base_model_prefix}.")
    ]


def _layers_of(model: Any) -> nn.ModuleList:
    count = model.config.num_hidden_layers
    for module in model.base_model.modules():
        if isinstance(module, nn.ModuleList) and len(module) == count:
            return module
    raise _unsupported(model, f"it has no list of its {count} layers")


def _unsupported(model: Any, cause: str) -> InputError:
    return InputError(
        f"the model_type {model.config.model_type!r} is not supported, because it cannot be run a layer at "
        f"a time ({cause})"
    )
