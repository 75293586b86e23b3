"""`haltwise train`."""

from pathlib import Path

from haltwise.cli.options import Device, Dtype, Json, Overrides, check_out
from haltwise.cli.output import print_json, print_table, say
from haltwise.experiments.recipe import read_recipe
from haltwise.utils.errors import log, unknown


def train(
    recipe: str,
    /,
    *,
    out: Path | None = None,
    overrides: Overrides = (),
    run: str | None = None,
    device: Device = "auto",
    dtype: Dtype = "auto",
    json: Json = False,
) -> None:
    """Train one model and record its splits. Run it again to resume, or under torchrun to share it.

    Args:
        recipe: A TOML file or a built-in name, such as quick.
        out: The run's folder; by default the one that `haltwise study` would use.
        run: Which of a grid's runs, as `haltwise study --dry-run` names them; by default the first.
    """
    read = read_recipe(recipe, overrides)
    from haltwise.core.trajectories import Trajectories
    from haltwise.experiments.conduct import checked_runs, conduct_run
    from haltwise.experiments.earlier import as_begun
    from haltwise.experiments.folder import RunFolder

    read = as_begun(read, overrides, out or Path("runs", read.name))
    runs = {planned.name: planned for planned in checked_runs(read, dtype)}
    name = run or next(iter(runs))
    if name not in runs:
        raise unknown("run", name, runs)
    if run is None and len(runs) > 1:
        log.info("%s has %d runs; training the first, %s. --run picks another", recipe, len(runs), name)
    out = out or Path("runs", read.name, name)
    check_out(out, folder=True)
    if not conduct_run(runs[name], out, device=device, dtype=dtype):
        return
    folder = RunFolder(out)
    validation = Trajectories.load(folder.record("validation"))
    accuracy, loss = validation.correct.mean(0).tolist(), validation.loss.mean(0, dtype=float).tolist()
    if json:
        print_json(
            {"run": name, "model": str(folder.model), "validation": {"accuracy": accuracy, "loss": loss}}
        )
        return
    rows = [[loop + 1, f"{accuracy[loop]:.1%}", f"{loss[loop]:.3f}"] for loop in range(validation.loops)]
    print_table(["loop", "accuracy", "loss"], rows, title="Forced exits on validation data")
    say("", f"Model: {folder.model}")
