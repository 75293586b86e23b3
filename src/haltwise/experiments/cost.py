"""An estimate of what runs cost, from their arithmetic and this machine's speed at matrix products."""

from collections.abc import Sequence
from typing import Any

import torch

from haltwise.experiments.jobs import job_for
from haltwise.experiments.plan import Run
from haltwise.inference.timing import seconds_of
from haltwise.utils.devices import choose_device, choose_dtype, describe

# Products grow with the square of the width, and all else in a step with the width. On a CPU they take about
# as long as each other at this width, judging by steps at widths 64 and 512.
BALANCED_WIDTH = 200


def estimate(runs: Sequence[Run], device_name: str, dtype: str) -> dict[str, Any]:
    """Each run's size, and its seconds of training if it had the device to itself."""
    device = choose_device(device_name)
    rate = _flops_per_second(device, choose_dtype(dtype, device))
    costs = [_cost(run, rate) for run in runs]
    totals = {key: sum(cost[key] for cost in costs) for key in ("flops", "seconds")}
    return {"runs": costs, **totals, "hardware": describe(device)}


def _cost(run: Run, flops_per_second: float) -> dict[str, Any]:
    model, train = run.settings.model, run.settings.train
    mlp_matrices = 3 if model.mlp == "swiglu" else 2
    parameters = model.layers * model.width * (4 * model.width + mlp_matrices * model.inner_width)
    tokens = round(train.steps * train.batch * job_for(run.settings).tokens_per_example)
    flops = 6.0 * parameters * model.loops * tokens  # two for each weight forwards, and four backwards
    return {
        "name": run.name,
        "parameters": parameters,
        "steps": train.steps,
        "tokens": tokens,
        "flops": flops,
        "seconds": flops / flops_per_second * (1 + BALANCED_WIDTH / model.width),
        "settings": run.settings.model_dump(mode="json"),
    }


def _flops_per_second(device: torch.device, dtype: torch.dtype) -> float:
    side = 768 if device.type == "cpu" else 4096
    matrix = torch.ones(side, side, device=device, dtype=dtype)
    return 2 * side**3 / min(seconds_of(lambda: matrix @ matrix, device) for _ in range(4))
