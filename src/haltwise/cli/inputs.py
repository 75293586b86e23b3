"""A loaded model with the way that its inputs are read, which is all that differs between kinds of model."""

from pathlib import Path
from typing import Any, Protocol

from haltwise.cli.language import flag, given
from haltwise.cli.questions import Questions
from haltwise.cli.sequences import Sequences
from haltwise.core.policy import Policy
from haltwise.core.trajectories import Trajectories
from haltwise.experiments.evaluation.settings import LoadOptions
from haltwise.inference.language import LanguageModel
from haltwise.inference.model import Model
from haltwise.inference.sequence import SequenceModel
from haltwise.tasks.multiple_choice.questions import QuestionOptions
from haltwise.utils.errors import InputError, error_context, log


class Inputs(Protocol):
    """`options` are the model's own, for `predict` or `record`."""

    @property
    def model(self) -> Model: ...

    def predict(self, file: Path | None, **options: Any) -> list[dict[str, Any]]:
        """A row for each input, with its answer and depth."""

    def record(self, task: str | None, split: str | None, **options: Any) -> Trajectories: ...

    def record_text(self, file: Path, *, window: int | None, **options: Any) -> Trajectories: ...

    def for_timing(self, task: str | None) -> Any: ...


def open_inputs(
    source: str,
    loading: LoadOptions,
    questions: QuestionOptions,
    policy: Policy | None,
    *,
    force: bool = False,
    **options: Any,
) -> Inputs:
    """Load the model as the policy's own was loaded, where the flags do not say otherwise."""
    inherited = {key: value for key, value in _loaded_as(policy, source).items() if key not in given(loading)}
    try:
        model = loading.model_copy(update=inherited).load(source, **options)
    except InputError as error:
        if not inherited:
            raise
        raise InputError(f"{error} (the policy's own model had {_spelt(inherited)})") from None
    if policy and not force and policy.calibration and policy.calibrated_for.model is None:
        log.warning("this policy names no model, so nothing shows that it was calibrated for %s", source)
    if isinstance(model, SequenceModel):
        return Sequences(model, questions)
    assert isinstance(model, LanguageModel)
    if policy and not force and policy.calibrated_for.model not in (None, model._fingerprint):
        stored = (policy.calibration or {}).get("loaded_as")
        own = (
            f"{stored.get('source')} {_spelt(_loaded_as(policy, stored.get('source')))}".strip()
            if stored
            else "the one that was recorded, with the same --revision, --exits, --loops and --state-seed"
        )
        raise InputError(
            f"this policy was calibrated for another model than {source} as it is loaded here; "
            f"its own is {own}. Use that, calibrate again, or lose the guarantee with --force"
        )
    return Questions(model, questions, policy)


def _loaded_as(policy: Policy | None, source: str) -> dict[str, Any]:
    """What `evaluate` noted in the policy. A revision means nothing under another name."""
    stored = ((policy and policy.calibration) or {}).get("loaded_as") or {}
    with error_context("the policy's loaded_as"):
        if not isinstance(stored, dict):
            raise InputError("must be a table")
        loading = LoadOptions.parse({key: value for key, value in stored.items() if key != "source"})
    kept = given(loading)
    return {key: value for key, value in kept.items() if key != "revision" or stored.get("source") == source}


def _spelt(loading: dict[str, Any]) -> str:
    return " ".join(
        f"{flag(key)} {' '.join(map(str, value)) if key == 'exits' else value}"
        for key, value in loading.items()
    )
