"""The tasks of an encoder. Each is a way to read its states, and one loss that its certificate bounds."""

from typing import Literal, NamedTuple

TaskName = Literal["classification", "multi-label", "tagging", "reranking", "zero-shot"]
Reads = Literal["mean", "pair", "tokens"]
LossName = Literal["label F1", "entity F1", "top k", "top label"]


class EncoderTask(NamedTuple):
    model: str  # as a message names one
    reads: Reads  # what haltwise's heads take: the tokens' mean, three summaries of a pair, or each token
    loss: LossName | None = None  # None is accuracy
    readouts: tuple[str, ...] | None = None  # the only ones that may stop its rows
    architecture: str = "ForSequenceClassification"  # in transformers
    problem_type: str | None = None

    @property
    def is_contest(self) -> bool:
        return self.reads == "pair"


ENCODER_TASKS: dict[TaskName, EncoderTask] = {
    "classification": EncoderTask("a classifier", "mean"),
    "multi-label": EncoderTask(
        "a multi-label classifier", "mean", "label F1", problem_type="multi_label_classification"
    ),
    # A signal that compares loops would meet other paddings as texts leave.
    "tagging": EncoderTask(
        "a tagger", "tokens", "entity F1", ("entropy", "top1", "margin"), "ForTokenClassification"
    ),
    "reranking": EncoderTask("a reranker", "pair", "top k", ("halt",)),
    "zero-shot": EncoderTask("a zero-shot classifier", "pair", "top label", ("halt",)),
}
