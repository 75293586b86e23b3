"""The pipeline for token classification, with transformers' ways to gather tokens into entities."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from haltwise.core.entities import OUTSIDE, entity_type
from haltwise.pipelines.base import Pipeline, as_list
from haltwise.utils.errors import InputError, unknown
from haltwise.utils.storage import Json

# A word's probabilities, from those of its tokens [n, C].
BY_WORD: dict[str, Callable[[NDArray], NDArray]] = {
    "first": lambda rows: rows[0],
    "max": lambda rows: rows[rows.max(1).argmax()],
    "average": lambda rows: rows.mean(0),
}
STRATEGIES = ("none", "simple", *BY_WORD)


class Piece(NamedTuple):
    """A token, or a word."""

    word: str
    start: int
    end: int
    probabilities: NDArray
    continues: bool = False  # whether it is a later token of its word


class TokenClassification(Pipeline):
    """A text or a list of texts."""

    def answer(
        self,
        inputs: Any,
        *,
        aggregation_strategy: str | None = "none",
        ignore_labels: Sequence[str] = (OUTSIDE,),
        batch_size: int | None = None,
    ) -> Any:
        strategy = str(getattr(aggregation_strategy, "value", aggregation_strategy)).lower()
        if strategy not in STRATEGIES:
            raise unknown("aggregation_strategy", strategy, STRATEGIES)
        texts = [inputs] if isinstance(inputs, str) else as_list(inputs)
        logits = self.run(texts, batch_size).logits
        if texts and logits is None:
            raise InputError(
                "these texts have too many tokens and tags for their scores to be kept; split them"
            )
        results = []
        for text, own in zip(texts, () if logits is None else logits, strict=True):
            pieces = list(self._tokens(text, own))
            if strategy in BY_WORD:
                runs = _runs(pieces, [not each.continues for each in pieces])
                pieces = [
                    self._joined(run, BY_WORD[strategy](np.stack([each.probabilities for each in run])))
                    for run in runs
                ]
            found = self._each(pieces) if strategy == "none" else self._grouped(pieces)
            results.append(
                [each for each in found if each.get("entity", each.get("entity_group")) not in ignore_labels]
            )
        return results[0] if isinstance(inputs, str) else results

    def _tokens(self, text: str, logits: NDArray) -> Iterator[Piece]:
        tokenizer = self.runner.inputs.tokenizer
        encoding = tokenizer.with_places(text)
        model = tokenizer.backend.model
        inner = zip(encoding.ids[1:-1], encoding.offsets[1:-1], logits[1:], strict=False)
        for number, (start, end), own in inner:
            token = str(tokenizer.backend.id_to_token(number))
            if token == getattr(model, "unk_token", None):
                yield Piece(text[start:end], start, end, softmax(own))
            elif getattr(model, "continuing_subword_prefix", None):
                yield Piece(token, start, end, softmax(own), len(token) != end - start)
            else:
                yield Piece(
                    token, start, end, softmax(own), start > 0 and " " not in text[start - 1 : start + 1]
                )

    def _each(self, pieces: list[Piece]) -> Iterator[Json]:
        for index, piece in enumerate(pieces, 1):
            found = {"entity": self._tag(piece), "score": piece.probabilities.max(), "index": index}
            yield found | {"word": piece.word, "start": piece.start, "end": piece.end}

    def _grouped(self, pieces: list[Piece]) -> Iterator[Json]:
        tags = [*map(self._tag, pieces)]
        types = [*map(entity_type, tags)]
        begins = [
            tag.startswith("B-") or kind != before
            for tag, kind, before in zip(tags, types, [None, *types], strict=False)
        ]
        for run in _runs(pieces, begins):
            whole = self._joined(run, np.array([each.probabilities.max() for each in run]))
            found = {"entity_group": self._tag(run[0]).split("-", 1)[-1], "score": whole.probabilities.mean()}
            yield found | {"word": whole.word, "start": whole.start, "end": whole.end}

    def _joined(self, run: list[Piece], probabilities: NDArray) -> Piece:
        decoder = self.runner.inputs.tokenizer.backend.decoder
        words = [each.word for each in run]
        return Piece(
            decoder.decode(words) if decoder else " ".join(words), run[0].start, run[-1].end, probabilities
        )

    def _tag(self, piece: Piece) -> str:
        return self.exits.class_names[piece.probabilities.argmax()]


def _runs(pieces: list[Piece], begins: list[bool]) -> list[list[Piece]]:
    runs: list[list[Piece]] = []
    for piece, is_new in zip(pieces, begins, strict=True):
        if is_new or not runs:
            runs.append([])
        runs[-1].append(piece)
    return runs
