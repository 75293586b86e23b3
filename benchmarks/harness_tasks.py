"""lm-evaluation-harness's own tasks over local rows, as the reference for prompts, scores and speed.

Only the download is replaced: prompts, shots and metrics come from the harness's task files.
"""

import json
from pathlib import Path

import datasets
import lm_eval.tasks
from lm_eval.api.task import ConfigurableTask
from lm_eval.tasks._yaml_loader import load_yaml

_CONFIGS = {
    "arc_easy": "arc/arc_easy.yaml",
    "arc_challenge": "arc/arc_challenge.yaml",
    "openbookqa": "openbookqa/openbookqa.yaml",
    "hellaswag": "hellaswag/hellaswag.yaml",
    "commonsense_qa": "commonsense_qa/default.yaml",
    "mmlu": "mmlu/default/mmlu_{subject}.yaml",
}


def harness_task(name: str, data: Path, *, shots: int, subject: str | None = None) -> ConfigurableTask:
    """The task `name` over `data/name/SPLIT.jsonl`. In the harness, each MMLU `subject` is a task."""
    splits = {}
    for path in (data / name).glob("*.jsonl"):
        with path.open(encoding="utf-8") as lines:
            rows = [row for row in map(json.loads, lines) if row.get("subject") == subject]
        splits[path.stem] = datasets.Dataset.from_list(rows)
    config = load_yaml(Path(lm_eval.tasks.__file__).parent / _CONFIGS[name].format(subject=subject))
    config |= {"num_fewshot": shots, "custom_dataset": lambda **_: datasets.DatasetDict(splits)}
    task = ConfigurableTask(config=config)
    task.set_fewshot_seed(1234)  # as `simple_evaluate` does
    return task


def harness_requests(task: ConfigurableTask, *, limit: int | None = None) -> list[list[tuple[str, str]]]:
    """For each of the first `limit` questions of the scored split, each choice's prompt and continuation."""
    task.set_fewshot_seed(1234)
    task.build_all_requests(limit=limit)
    requests: dict[int, list[tuple[str, str]]] = {}
    for instance in task.instances:
        requests.setdefault(instance.doc_id, []).append(instance.arguments)
    return list(requests.values())
