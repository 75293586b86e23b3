"""What a page adds for a model trained on text: perplexity, the cost of real exits, and samples."""

from collections.abc import Iterator, Sequence

from haltwise.reporting import charts
from haltwise.reporting.figures import DEPTH, READOUT_LOOKS
from haltwise.reporting.pieces import Figure, Sample, Table, number, readout_name
from haltwise.utils.storage import Json


def perplexity_frontiers(runs: Sequence[Json]) -> Iterator[Figure]:
    rows = [
        {"panel": run["name"], "curve": readout_name(readout), "x": depth, "perplexity": perplexity}
        for run in runs
        for readout, curve in run.get("perplexity", {}).items()
        for depth, perplexity in zip(curve["depth"], curve["perplexity"], strict=True)
    ]
    if rows:
        loops = len(runs[0]["evidence"]["forced_exits"]["accuracy"])
        yield Figure(
            "perplexity",
            "Perplexity against mean depth",
            "On test texts, from the record, where every token saw a full-depth context. Lower is better.",
            charts.curves(rows, READOUT_LOOKS, x=DEPTH, loops=loops, y="perplexity"),
        )


def exit_costs(runs: Sequence[Json]) -> Iterator[Table]:
    columns = {
        "full_perplexity": ("Perplexity at full depth", ".2f"),
        "recorded_perplexity": ("As recorded", ".2f"),
        "real_perplexity": ("With real exits", ".2f"),
        "real_depth": ("Their mean depth", ".2f"),
        "token_agreement": ("Generated tokens that full depth would write", ".1%"),
        "identical": ("Identical continuations", ".0%"),
    }
    rows = [
        [run["name"], *(number(run["generation"]["cost"][key], spec) for key, (_, spec) in columns.items())]
        for run in runs
        if run.get("generation")
    ]
    if rows:
        yield Table(
            "generation",
            "What the policy's exits cost in generation",
            "Measured on some test texts. A token that exits leaves deeper loops an approximate cache, "
            "which no record shows, so the certificate does not cover generation.",
            ["Run", *(title for title, _ in columns.values())],
            rows,
        )


def samples(runs: Sequence[Json]) -> Iterator[Sample]:
    for run in runs:
        if made := run.get("generation"):
            texts = [
                (each["prompt"], list(zip(each["pieces"], map(int, each["depths"]), strict=True)))
                for each in made["samples"]
            ]
            loops = len(run["evidence"]["forced_exits"]["accuracy"])
            yield Sample(f"Greedy text from {run['name']}, coloured by each token's depth", loops, texts)
