"""One evaluation, from its settings to its files. The same call again goes on where it stopped."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from haltwise.analysis.calibrate import examples_needed
from haltwise.core.policy import Policy
from haltwise.core.readouts import Readout
from haltwise.experiments.damage import check_evaluation_files
from haltwise.experiments.evaluation import timing
from haltwise.experiments.evaluation.finding import finding
from haltwise.experiments.evaluation.folder import check_folder, claim_folder, describe_questions
from haltwise.experiments.evaluation.paper import paper_row
from haltwise.experiments.evaluation.recording import Recording
from haltwise.experiments.evaluation.results import analyse
from haltwise.experiments.evaluation.settings import Evaluation
from haltwise.experiments.folder import check_summary, locked
from haltwise.inference.language import LanguageModel
from haltwise.models.lm.checkpoint import locate
from haltwise.reporting.files import write_report
from haltwise.tasks.multiple_choice import load_task
from haltwise.tasks.multiple_choice.questions import QuestionSet
from haltwise.utils.devices import choose_device, choose_dtype, describe, dtype_name
from haltwise.utils.errors import InputError, log
from haltwise.utils.progress import progress
from haltwise.utils.storage import Json, write_json

UNEVEN = 1.5  # a first loop of this many mean ones makes depths flatter a policy

Splits = tuple[QuestionSet, QuestionSet]  # validation and test


@dataclass(frozen=True, kw_only=True)
class Running:
    """How the model is run, which a recipe does not say."""

    device: str = "auto"
    dtype: str = "auto"
    batch_size: int | None = None
    readouts: Sequence[Readout] = ()


def conduct_evaluation(settings: Evaluation, out: Path, running: Running, *, label: str = "") -> Json:
    """Returns the summary. `label` is the model's name in the paper, where its own is another."""
    splits, wanted = _check(settings, out, running)
    checkpoint = locate(settings.model, settings.revision)  # a mistyped name leaves no folder behind
    with locked(out):
        model, loaded_as = _load(checkpoint, settings, running)
        claim_folder(out, wanted | {"model": model._fingerprint})
        recordings = _prepare(model, splits, out, running)
        total = sum(len(split.questions) for split in splits)
        log.info(f"{sum(len(each.remaining) for each in recordings):,} of {total:,} questions to record")
        with progress("recording", sum(int(each.batches.tokens.sum()) for each in recordings)) as advance:
            validation, test = (each.finish(advance) for each in recordings)
        log.info("comparing, diagnosing and calibrating")
        results, policy = analyse(validation, test, settings)
        _save_policy(policy, {"loaded_as": loaded_as, "dtype": wanted["dtype"]}, out / "policy.json")
        timed, certified = timing.worth_timing(policy, results)
        sample = timing.timed_sample(*splits)
        measured = timing.measure(model, sample, timed, out / "timing.json", running.batch_size)
        name, task = settings.model_name, splits[1].task
        summary = {
            "type": "evaluation",
            "name": f"{name} on {task}",
            "description": "Each question exits once, for all of its choices.",
            "model": {"name": name, **loaded_as, "fingerprint": model._fingerprint, "dtype": wanted["dtype"]},
            "task": task,
            "shots": len(splits[1].questions[0].shots),
            "settings": settings.model_dump(mode="json"),
            "paper": paper_row(label or name, task, settings),
            "timing": measured | {"certified": certified},
            **results,
        }
        summary["finding"] = finding(summary)
        write_json(out / "summary.json", "summary", summary)
        write_report(out)
    return summary


def estimate_evaluation(settings: Evaluation, out: Path, running: Running) -> Json:
    """Make every check, and run a few batches to estimate the time that is left. Nothing is written."""
    splits, wanted = _check(settings, out, running)
    model, _ = _load(locate(settings.model, settings.revision), settings, running)
    check_folder(out, {"model": model._fingerprint})
    recordings = _prepare(model, splits, out, running)
    remaining = sum(len(each.remaining) for each in recordings)
    seconds = timing.estimate_recording(recordings)
    timed = len(timing.timed_sample(*splits).questions)
    return {
        "model": settings.model,
        "task": splits[1].task,
        "loops": model.loops,
        "shots": len(splits[1].questions[0].shots),
        "validation_rows": len(splits[0].questions),
        "test_rows": len(splits[1].questions),
        "remaining_rows": remaining,
        "tokens": sum(int(each.batches.tokens.sum()) for each in recordings),
        "seconds": seconds * (1 + timing.PASSES * timed / max(remaining, 1)),
        "hardware": f"{describe(model._device)}, {wanted['dtype']}",
    }


def _check(settings: Evaluation, out: Path, running: Running) -> tuple[Splits, Json]:
    """All that can be refused without the model, which may be a long download."""
    dtype = choose_dtype(running.dtype, choose_device(running.device))
    if running.batch_size is not None and running.batch_size < 1:
        raise InputError(f"--batch-size must be at least 1, not {running.batch_size}")
    task = load_task(settings.task, settings.questions)
    splits = task.validation, task.test
    for split in splits:
        lacking = [question.id for question in split.questions if question.answer is None]
        if 0 < len(lacking) < len(split.questions):
            raise InputError(
                f"{split.task}: the {split.split} question {lacking[0]} has no answer; give all or none"
            )
    signals = sorted({readout.name for readout in running.readouts})
    wanted = describe_questions(splits) | {"dtype": dtype_name(dtype), "signals": signals}
    check_folder(out, wanted)
    check_summary(out, "evaluation")
    check_evaluation_files(out)
    _warn_if_too_few(splits[0], settings)
    return splits, wanted


def _warn_if_too_few(validation: QuestionSet, settings: Evaluation) -> None:
    """The certificate says so too, but only after the recording."""
    distinct = len({question.group or question.id for question in validation.questions})
    needed = examples_needed(settings.max_drop, settings.confidence)
    if distinct < needed:
        drops = (percent / 100 for percent in range(1, 51))
        least = next((drop for drop in drops if examples_needed(drop, settings.confidence) <= distinct), None)
        or_allow = f", or allow a drop of {least} or more" if least else ""
        log.warning(
            f"no early exit can be certified: --max-drop {settings.max_drop} needs {needed:,} validation "
            f"questions, and there are {distinct:,}. Add questions{or_allow}; "
            "readouts are compared all the same"
        )


def _load(folder: Path, settings: Evaluation, running: Running) -> tuple[LanguageModel, Json]:
    """Also how to load just this model again: a hub name's revision becomes the commit that it means now."""
    loading = settings.loading.model_copy(update={"revision": None})
    model = loading.load(str(folder), device=running.device, dtype=running.dtype)
    if not isinstance(model, LanguageModel):
        raise InputError(f"{settings.model} is not a language model; use haltwise record, then compare")
    if model.loops < 2:
        raise InputError(f"{settings.model} has one loop, so no earlier exit; see --loops and --exits")
    if (first := model._work(1)) >= UNEVEN:
        log.warning(
            f"a depth counts exits, which are unevenly spaced here: the first already takes "
            f"{first / model.loops:.0%} of the layers, so judge savings by the measured time"
        )
    commit = None if folder == Path(settings.model).expanduser() else folder.name
    return model, {"source": settings.model, **loading.model_dump(mode="json"), "revision": commit}


def _prepare(model: LanguageModel, splits: Splits, out: Path, running: Running) -> list[Recording]:
    return [
        Recording.prepare(
            model, split, out / f"{split.split}.safetensors", running.readouts, running.batch_size
        )
        for split in splits
    ]


def _save_policy(policy: Policy, loading: Json, file: Path) -> None:
    """With how its model was loaded, so that `predict` and `bench` can do the same."""
    calibration = policy.calibration or {}
    if file.exists():
        old = Policy.load(file)
        rates = {key: (old.calibration or {}).get(key) for key in ("max_drop", "confidence")}
        if old != policy or not rates.items() <= calibration.items():
            promise = " and ".join(f"--{key.replace('_', '-')} {rate}" for key, rate in rates.items())
            log.warning(f"{file} held {old}, for {promise}; it is replaced, and the records are kept")
    replace(policy, calibration=calibration | loading).save(file)
