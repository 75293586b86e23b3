"""The options that say how a model is loaded. They import no PyTorch, so that --help starts quickly."""

from pydantic import ConfigDict

from haltwise.models.options import CandidateOptions
from haltwise.utils.config import Settings


class ModelOptions(Settings):
    """How a language model is loaded."""

    model_config = ConfigDict(use_attribute_docstrings=True)  # they are the flags' help

    revision: str | None = None
    """The branch, tag or commit of a hub name."""
    exits: tuple[int, ...] = ()
    """The layers after which a Llama-style model may exit. Default: six, evenly spaced."""
    loops: int | None = None
    """Run a looped model with this many loops, not its own number."""
    state_seed: int | None = None
    """Draw Huginn's first state, which is otherwise zero."""


class LoadOptions(CandidateOptions, ModelOptions):
    """How any model is loaded."""
