"""What the graphs of all encoders share: texts in order of length, and layers that run on chunks of them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from haltwise.inference.export.builder import FLOAT, INT64, Builder, Signature, Value, Values
from haltwise.inference.inputs.texts import TextInputs

# With padding. It keeps a layer's activations in the cache, and one long text from padding all the others.
CHUNK_TOKENS = 512
TYPES = "token_type_ids"


class Texts(NamedTuple):
    """A batch, longest text first. The first three are [N, L]."""

    ids: Value
    is_real: Value
    types: Value
    lengths: Value  # [N]
    order: Value  # [N]: each one's index in the batch


class TextFront:
    """The inputs of an encoder's graph."""

    def __init__(self, inputs: TextInputs, *, has_types: bool) -> None:
        ids, types = inputs.tokenizer.encode([("a", "b")])[0][0].T
        reads_types = has_types and inputs.exits.takes_pairs and types.any()
        self.separator = int(ids[types.argmax() - 1]) if reads_types else None
        self.inputs: Signature = dict.fromkeys(("input_ids", "attention_mask"), (INT64, ["N", "L"]))
        if reads_types:
            self.inputs[TYPES] = (INT64, ["rows_with_types", "places_with_types"])

    def texts(self, g: Builder) -> Texts:
        """A row that is all padding, as servers send to warm up or to fill a batch, keeps its first token."""
        positions = g.Range(1, g.Add(g.Gather(g.Shape("input_ids"), 1), 1), 1)
        ends = g.Mul(g.Cast(g.Greater("attention_mask", 0), to=INT64), positions)
        lengths = g.Max(g.ReduceMax(ends, [1], keepdims=0), 1)
        lengths, order = g.node("TopK", lengths, g.Shape(lengths), outputs=2)
        is_real = g.LessOrEqual(positions, g.Unsqueeze(lengths, [1]))
        return Texts(g.Gather("input_ids", order), is_real, g.Gather(self._types(g), order), lengths, order)

    def _types(self, g: Builder) -> Value:
        """They are an optional input. Without them, a second text begins after the first separator."""
        if self.separator is None:
            return g.Mul("input_ids", 0)
        given = g.constant(np.zeros((0, 0), np.int64), TYPES)

        def guessed() -> Values:
            return [g.CumSum(g.Cast(g.Equal("input_ids", self.separator), to=INT64), 1, exclusive=1)]

        return g.Min(*g.choose(g.Greater(g.Size(given), 0), lambda: [given], guessed), 1)


def in_chunks(g: Builder, lengths: Value, count: int, run: Callable[[Value, Value], Values]) -> Values:
    """Run on chunks of rows, whose `lengths` descend, and join each of the `count` results along its rows.

    `run` is given the chunk's first row, and the one after its last, as vectors of one number.
    """
    total = g.Shape(lengths)

    def turn(_: Value, carried: Values) -> Values:
        start, *sequences = carried
        stop = g.Min(g.Add(start, g.Max(g.Div(CHUNK_TOKENS, g.Gather(lengths, start)), 1)), total)
        results = (g.SequenceInsert(*pair) for pair in zip(sequences, run(start, stop), strict=True))
        return [g.Squeeze(g.Less(stop, total), [0]), stop, *results]

    empty = [g.SequenceEmpty(dtype=FLOAT) for _ in range(count)]
    _, *sequences = g.repeat(None, True, [g.constant([0]), *empty], turn)
    return [g.ConcatFromSequence(each, axis=0) for each in sequences]
