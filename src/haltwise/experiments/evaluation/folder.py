"""An evaluation's folder holds the results of one model on one set of questions, and of nothing else."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple
from pathlib import Path
from typing import Any

from haltwise.experiments.folder import EVALUATION
from haltwise.tasks.multiple_choice.questions import QuestionSet
from haltwise.utils.errors import InputError
from haltwise.utils.storage import digest, read_json, write_json

RESULTS = ("*.safetensors", "*.parts/*.safetensors", "policy.json", "summary.json", "report.html", "run.json")

# What decides a record, in the order in which a change is reported.
_CHANGES = {
    "prompt": "other prompts (shots, template, classes or columns)",
    "normalisation": "another --normalisation",
    "questions": "other questions (the data, --limit, --seed or the split has changed)",
    "model": "another model (its weights, --revision, --exits, --loops or --state-seed)",
    "dtype": "another --dtype",
    "signals": "other --signal options",
}


def describe_questions(splits: Sequence[QuestionSet]) -> dict[str, Any]:
    fingerprints = [[digest(astuple(question)) for question in split.questions] for split in splits]
    return {
        "prompt": splits[0].prompt,
        "normalisation": splits[0].normalisation,
        "questions": digest(fingerprints),
    }


def check_folder(out: Path, wanted: Mapping[str, Any]) -> None:
    """Refuse a folder that holds results of anything else. `wanted` may give only what is known so far."""
    result = next((path for pattern in RESULTS for path in out.glob(pattern)), None)
    if result is None:
        return
    if not (out / EVALUATION).exists():
        raise InputError(f"{result} exists but is not an evaluation's; use another --out")
    stored = read_json(out / EVALUATION, "run")
    for key, change in _CHANGES.items():
        if key not in stored:
            raise InputError(f"{out / EVALUATION}: {key} is missing; restore that file, or delete its folder")
        if key in wanted and stored.get(key) != wanted[key]:
            raise InputError(f"{out} holds results for {change}. Use another --out, or delete the folder")


def claim_folder(out: Path, wanted: Mapping[str, Any]) -> None:
    check_folder(out, wanted)
    write_json(out / EVALUATION, "run", wanted)
