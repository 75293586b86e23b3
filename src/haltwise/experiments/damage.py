"""Before work goes on in a folder, open what earlier sittings left there, and say how to replace it."""

from collections.abc import Callable
from pathlib import Path

from haltwise.core.policy import Policy
from haltwise.core.trajectories import Trajectories
from haltwise.experiments.folder import RunFolder
from haltwise.models import checkpoint
from haltwise.training.trainer import read_log
from haltwise.utils.errors import InputError
from haltwise.utils.storage import read_json, read_tensors

_AGAIN = "delete that file to have it made again"

# What every file of these names has held since the first format version.
_RESULT_KEYS = {
    "analysis.json": ("loops", "validation_rows", "test_rows", "frontiers", "evidence", "policy", "training"),
    "diagnosis.json": ("inputs", "diagnosis"),
    "timing.json": ("speedup", "speedup_range", "ceiling", "mean_depth", "hardware"),
    "generation.json": ("cost", "samples"),
}


def check_run_files(folder: RunFolder) -> None:
    analysed = folder.analysis.exists()
    _open(
        folder.state,
        lambda file: read_tensors(file, "training state"),
        "delete that file to train from the start",
    )
    if not analysed:
        if (folder.model / checkpoint.CONFIG).exists():
            _open(folder.model, checkpoint.load, f"delete {folder.path} to train again")
        _open(folder.log, _read_log, "delete that file, which only the training curves need")
    # A run that has its analysis is skipped, whatever else it lacks.
    _check_results(
        folder.path, "delete that file and analysis.json to have both made again" if analysed else _AGAIN
    )


def check_evaluation_files(folder: Path) -> None:
    _check_results(folder, _AGAIN)


def _check_results(folder: Path, hint: str) -> None:
    """`hint` is for the records and the policy."""
    for split in ("validation", "test", "harder"):
        _open(folder / f"{split}.safetensors", Trajectories.load, hint)
    _open(folder / "policy.json", Policy.load, hint)
    for name in _RESULT_KEYS:
        _open(folder / name, _read_result, _AGAIN)


def _open(file: Path, read: Callable[[Path], object], hint: str) -> None:
    if file.exists():
        try:
            read(file)
        except InputError as error:
            raise InputError(f"{error}; {hint}") from None


def _read_result(file: Path) -> None:
    stored = read_json(file, "summary")
    for key in _RESULT_KEYS[file.name]:
        if key not in stored:
            raise InputError(f"{file}: {key} is missing")


def _read_log(file: Path) -> None:
    try:
        whole = all({"step", "seconds", "loss", "accuracy"} <= set(entry) for entry in read_log(file))
    except (ValueError, TypeError):
        whole = False
    if not whole:
        raise InputError(f"{file}: a line is not an entry of a training log")
