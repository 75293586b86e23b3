"""What jobs would cost on this machine, from a few of their real steps. Nothing is written."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from torch.utils.flop_counter import FlopCounterMode

from haltwise.experiments.job import Job
from haltwise.experiments.sources.existing import ExistingModel
from haltwise.experiments.sources.trained import TrainedModel
from haltwise.experiments.timing import SHARE
from haltwise.inference.timing import seconds_of
from haltwise.training.trainer import Step
from haltwise.utils.devices import autocast, choose_dtype, describe, varying_shapes
from haltwise.utils.distributed import Distributed
from haltwise.utils.storage import Json, digest

FIRST_BATCH = 4
PROBE_SECONDS = 0.3  # for one step, whose batch is cut down until it fits


class StepCost(NamedTuple):
    """The cost of a step on one batch. All but the optimiser's time grows with the rows."""

    rows: int
    parameters: int
    tokens: float  # for each row, as are the next two
    flops: float
    seconds: float
    optimiser_seconds: float
    other_seconds: float  # of the whole job


def estimate_training(sources: Sequence[TrainedModel]) -> Json:
    """Each run's size, and the seconds that it should take."""
    costs: dict[str, StepCost] = {}
    runs: list[Json] = []
    for source in sources:
        settings = source.settings
        train = settings.train
        # Runs that differ only in their seed or in how their losses are weighted take as long.
        running = settings.objective.reach(settings.model.loops)
        key = digest(settings.model_dump(mode="json", include={"task", "model", "train"}), running)
        cost = costs[key] = costs.get(key) or _step_cost(source)
        rows = train.steps * train.batch
        runs.append(
            {
                "name": source.folder.path.name,
                "steps": train.steps,
                "parameters": cost.parameters,
                "tokens": round(rows * cost.tokens),
                "flops": rows * cost.flops,
                "seconds": rows * cost.seconds + train.steps * cost.optimiser_seconds + cost.other_seconds,
                "settings": settings.model_dump(mode="json"),
            }
        )
    totals = {key: sum(run[key] for run in runs) for key in ("flops", "seconds")}
    return {"runs": runs, **totals, "hardware": describe(sources[0].placement["device"])}


def estimate_evaluation(source: ExistingModel) -> Json:
    """What is left to record, and the seconds that it should take with the timing."""
    source.check_folder()
    recordings = Job(source).unfinished_recordings().values()
    return {
        "model": source.settings.model,
        "task": source.dataset("test").source["task"],
        "unit": source.unit,
        "loops": source.runner.loops,
        "shots": source.shots,
        **{f"{split}_rows": len(data) for split, data in source.splits.items()},
        "remaining_rows": sum(int((~each.done).sum()) for each in recordings),
        "tokens": sum(int(each.batches.tokens[~each.done].sum()) for each in recordings),
        "seconds": sum(each.estimate_seconds() for each in recordings) * (1 + SHARE),
        "hardware": f"{describe(source.runner.device)}, {source.runner.scope().dtype}",
    }


def _step_cost(source: TrainedModel) -> StepCost:
    """A batch of a large model can take minutes on a CPU, so a small one shows how many rows to try."""
    batch = source.settings.train.batch
    cost = _probe(source, min(batch, FIRST_BATCH))
    rows = min(batch, int(PROBE_SECONDS / cost.seconds))
    if rows > 2 * cost.rows:
        cost = _probe(source, rows)
    source.unload()
    return cost


@varying_shapes()
def _probe(source: TrainedModel, rows: int) -> StepCost:
    device = source.placement["device"]
    dtype = choose_dtype(source.options.dtype, device)
    module, batches, tokens, other_seconds = source.probe(rows, Distributed(device))
    train = source.settings.train.model_copy(update={"compile": False})
    step = Step(module.to(device), train, dtype)

    def gradients(number: int) -> None:
        with autocast(device, dtype):
            loss, _ = module(batches(number).to(device))
        loss.backward()

    with FlopCounterMode(display=False) as counter:
        gradients(0)  # also the warm-up
    seconds = min(seconds_of(partial(gradients, number), device) for number in (1, 2))
    step.optimiser.prepare(0)
    optimiser_seconds = min(seconds_of(step.optimiser.step, device) for _ in range(2))
    block = [weight for weight in module.network.layers.parameters() if weight.ndim > 1]
    parameters = sum(weight.numel() for weight in block or module.parameters())
    flops = counter.get_total_flops() / rows
    return StepCost(rows, parameters, tokens, flops, seconds / rows, optimiser_seconds, other_seconds)
