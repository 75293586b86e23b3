"""What earlier releases stored, in today's form. Every file passes through here as it is read.

A field that older files merely lack has a default where it is declared, and needs nothing here.
"""

from contextlib import suppress
from typing import Any

Json = dict[str, Any]


def migrate(kind: str, content: Json) -> Json:
    """A stored file's content, as this release would have written it."""
    # A damaged file is left for its reader to name the damage.
    with suppress(AttributeError, KeyError, TypeError):
        if kind == "run":
            _migrate_manifest(content)
        if kind == "summary":
            _migrate_summary(content)
        if kind in ("summary", "policy"):
            _rename_policies(content)
    return content


def older_origin(origin: Json) -> Json:
    """A record's origin as it was before 0.5.0, when it went into the keys of a recording's parts."""
    newer = {"weights", "tokenizer", "dtype", *(["step"] if origin.get("step") == "exit" else [])}
    return {key: value for key, value in origin.items() if key not in newer}


def _rename_policies(stored: Any) -> None:
    """A timing is matched to its policy by name. Before 0.5.0, a name called any maximum depth a loop."""
    if isinstance(stored, dict) and isinstance(stored.get("policy"), str):
        stored["policy"] = stored["policy"].replace("(up to loop ", "(up to depth ")
    if isinstance(stored, dict | list):
        for part in stored.values() if isinstance(stored, dict) else stored:
            _rename_policies(part)


def _migrate_manifest(manifest: Json) -> None:
    if "analysis" in manifest.get("settings", ()):
        manifest.setdefault("analysis", manifest["settings"]["analysis"])
    if "questions" in manifest:  # an evaluation, whose texts were once copies only if they read alike
        manifest.setdefault("joins_copies", False)


def _migrate_summary(stored: Json) -> None:
    """Before 0.5.0 a finding had no headline apart, and a run took its sizes from its experiment."""
    if "finding" not in stored or "headline" in stored:
        return
    if "acc_norm" in stored:
        _migrate_evaluation(stored)
    first, stop, _ = stored["finding"].partition(". ")
    stored["headline"] = first + stop.strip()
    stored["is_outdated"] = True
    experiments = {each["name"]: each for each in stored.get("experiments", ())}
    for run in stored.get("runs", ()):
        if "acc_norm" in run:
            _migrate_evaluation(run)
        elif "evidence" in run:
            has_labels = not (stored.get("caution") or "").startswith("These texts have no labels")
            _migrate_run(run, experiments[run["experiment"]], has_labels=has_labels)


def _migrate_evaluation(run: Json) -> None:
    run.setdefault("unit", "question")
    run["private"] = True
    run["first_loop_accuracy"] = run["evidence"]["forced_exits"]["accuracy"][0]


def _migrate_run(run: Json, experiment: Json, *, has_labels: bool) -> None:
    settings = experiment["settings"]
    run["loops"] = len(run["evidence"]["forced_exits"]["accuracy"])
    run["validation_rows"] = experiment["validation_rows"]
    run["test_rows"] = experiment["test_rows"]
    run["private"] = "path" in settings.get("task", ())
    run["unit"] = "token" if "perplexity" in run else "example"
    run["step"] = "loop" if settings.get("model", {}).get("looped", True) else "layer"
    run["labelled"] = has_labels and (run["policy"] is None or run["policy"]["calibration"]["labelled"])
    lacking: Json = {"gate": None, "by_difficulty": [], "ordering": {}}
    run["evidence"] |= lacking | {"rows": run["test_rows"], "majority_rate": experiment["majority_rate"]}
