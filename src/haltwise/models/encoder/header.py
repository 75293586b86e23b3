"""What an encoder answers with: the header of its file of exits, which an export keeps too."""

from typing import Self

from pydantic import NonNegativeInt, PositiveInt

from haltwise.core.losses import GateKind
from haltwise.core.tasks import ENCODER_TASKS, TaskName
from haltwise.models.encoder.exits import Heads
from haltwise.models.options import HYPOTHESIS, TOP_K, CandidateOptions
from haltwise.utils.config import Settings, check_apply, given, omitted
from haltwise.utils.errors import InputError
from haltwise.utils.storage import Json


class ExitsHeader(Settings):
    """The header of the file of exits."""

    class_names: tuple[str, ...]
    heads: Heads | None
    head_width: NonNegativeInt = 0  # of their hidden layer, if they have one
    gate: GateKind | None
    longest: PositiveInt  # in tokens
    # Whether a file may give a class by its number, which an alphabetical order does not allow.
    numbered: bool
    labels: tuple[str, ...] = ()  # as the training file wrote each class
    columns: dict[str, str]  # the names of the training file's columns, by the option that gives each
    act: bool = False  # whether its answers are ACT's mix of its depths
    task: TaskName = omitted("classification")
    top_k: PositiveInt = omitted(TOP_K)  # of a query's documents; for a text's labels it is 1
    candidate_labels: tuple[str, ...] = omitted(())
    hypothesis_template: str = omitted(HYPOTHESIS)
    raw_scores: bool = omitted(False)  # whether sentence-transformers leaves a reranker's scores unsquashed

    @property
    def takes_pairs(self) -> bool:
        """Whether it may have been trained on pairs of texts."""
        reads = ENCODER_TASKS[self.task].reads
        return reads == "pair" or (reads == "mean" and ("pair_column" in self.columns or not self.columns))

    @property
    def score_column(self) -> int:
        """The logit by which candidates are ranked."""
        if self.task != "zero-shot":
            return 0
        for number, name in enumerate(self.class_names):
            if name.lower().startswith("entail"):
                return number
        raise InputError(
            f"zero-shot classification needs a model with the class entailment, not "
            f"{', '.join(self.class_names):.200}"
        )

    @property
    def options(self) -> Json:
        """Those under which another checkpoint does the same task."""
        if self.task == "zero-shot":
            return {
                "candidate_labels": self.candidate_labels,
                "hypothesis_template": self.hypothesis_template,
            }
        return {"top_k": self.top_k} if self.task == "reranking" else {}

    def with_options(self, options: CandidateOptions) -> Self:
        """For another top k, or for zero-shot classification into these labels."""
        chosen = {
            name: each for name, each in given(options).items() if name in CandidateOptions.model_fields
        }
        is_nli = self.task == "zero-shot" or (
            self.task == "classification" and not self.heads and not self.gate
        )
        allowed = ["candidate_labels", "hypothesis_template"] * is_nli + ["top_k"] * (
            self.task == "reranking"
        )
        check_apply(chosen, allowed, f"to {ENCODER_TASKS[self.task].model}{' with exits' * bool(self.heads)}")
        if not chosen or not is_nli:
            return self.model_copy(update=chosen)
        made = self.model_copy(update=chosen | {"task": "zero-shot", "top_k": 1})
        if not made.candidate_labels:
            raise InputError("a hypothesis template needs --candidate-labels")
        made.score_column  # noqa: B018
        return made
