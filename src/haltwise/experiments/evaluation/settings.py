"""What an evaluation is of: a model, the way that it is loaded, and a task."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import Field

from haltwise.tasks.multiple_choice.questions import QuestionOptions
from haltwise.utils.config import Settings

if TYPE_CHECKING:
    from haltwise.inference.model import Model


class LoadOptions(Settings):
    """How a language model is loaded."""

    revision: str | None = None
    """The branch, tag or commit of a hub name."""
    exits: tuple[int, ...] = ()
    """The layers after which a Llama-style model may exit. Default: six, evenly spaced."""
    loops: int | None = None
    """Run a looped model with this many loops, not its config's."""
    state_seed: int | None = None
    """Draw Huginn's first state, which is otherwise zero."""

    def load(self, model: str, **options: Any) -> "Model":
        from haltwise.inference.loading import load  # imports PyTorch, which --help does not need

        exits = self.exits or None
        return load(
            model, revision=self.revision, exits=exits, seed=self.state_seed, loops=self.loops, **options
        )


class Evaluation(LoadOptions, QuestionOptions):
    """A recipe's [evaluate] table, whose keys are the flags of `haltwise evaluate`."""

    model: str = Field(min_length=1)
    task: str = Field(min_length=1)
    max_drop: float = Field(0.01, gt=0, lt=1)
    confidence: float = Field(0.95, gt=0, lt=1)

    @property
    def loading(self) -> LoadOptions:
        return LoadOptions.parse(self.model_dump(include=set(LoadOptions.model_fields)))

    @property
    def questions(self) -> QuestionOptions:
        return QuestionOptions.parse(self.model_dump(include=set(QuestionOptions.model_fields)))

    @property
    def model_name(self) -> str:
        return Path(self.model).resolve().name
