"""`haltwise.pipeline`: a folder under its own policy, called as transformers' pipeline is."""

from pathlib import Path
from typing import Any

from haltwise.core.policy import Policy
from haltwise.core.tasks import TaskName
from haltwise.inference.inputs.texts import TextInputs
from haltwise.inference.loading import load
from haltwise.inference.model import runner_of
from haltwise.pipelines.base import Pipeline
from haltwise.pipelines.ranking import Reranking, ZeroShotClassification
from haltwise.pipelines.texts import TextClassification
from haltwise.pipelines.tokens import TokenClassification
from haltwise.utils.errors import InputError
from haltwise.utils.storage import PathLike

PIPELINES: dict[TaskName, type[Pipeline]] = {
    "classification": TextClassification,
    "multi-label": TextClassification,
    "tagging": TokenClassification,
    "reranking": Reranking,
    "zero-shot": ZeroShotClassification,
}


def pipeline(folder: PathLike, *, device: str = "auto", dtype: str = "auto", **defaults: Any) -> Any:
    """Open an export or a run's folder as transformers' pipeline for its task, under the folder's policy.

    `defaults` are options for every call, such as `top_k` or `batch_size`.
    """
    file = Path(folder).expanduser() / "policy.json"
    if not file.is_file():
        raise InputError(
            f"{folder}: has no policy.json; give the --out of haltwise speedup, finetune or export"
        )
    policy = Policy.load(file)
    runner = runner_of(load(folder, like=policy, device=device, dtype=dtype))
    if not isinstance(runner.inputs, TextInputs):
        raise InputError(f"{folder}: is no model of texts, so it has no pipeline; open it with haltwise.load")
    runner.resolve(policy)  # which refuses another model's policy now, and not at the first call
    return PIPELINES[runner.inputs.exits.task](runner, policy, defaults)
