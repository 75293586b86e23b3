"""`speedup`, `evaluate`, `finetune`, `study`, `report` and `export`: a whole job in one call.

All but the last end with a page. Their work is done by `commands`, which leaves the drawing to its caller.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from haltwise import commands
from haltwise.analysis.options import CONFIDENCE, MAX_DROP
from haltwise.commands import Pair, write_report
from haltwise.core.policy import Policy
from haltwise.core.protocols import LoopedModel
from haltwise.core.readouts import Readout
from haltwise.core.trajectories import Trajectories
from haltwise.experiments.recipe import Overrides, read_recipe
from haltwise.experiments.settings import RunOptions
from haltwise.experiments.summary import Summary
from haltwise.inference.export.folder import Export
from haltwise.inference.export.session import import_exporter
from haltwise.inference.model import Model
from haltwise.inference.runner import Baseline
from haltwise.tasks.options import TextColumns
from haltwise.tasks.tables.frames import as_file
from haltwise.utils.storage import Json, PathLike

Slurm = bool | Mapping[str, Any]


def speedup(
    model: Any,
    task: Any,
    *,
    out: PathLike,
    tokenizer: Any = None,
    max_drop: float = MAX_DROP,
    confidence: float = CONFIDENCE,
    embed_texts: bool = False,
    **options: Any,
) -> Summary:
    """Turn an encoder into a faster export that is certified to give its answers. The same call resumes.

    `model` is a hub name, a folder, or a loaded model of transformers' with its `tokenizer`. `task` has
    examples of its inputs, which need no labels: a file, a list, a DataFrame or a `datasets.Dataset`.

    `out` gets the export and its report, and `pipeline` opens it. The other `options` are `max_class_drop`,
    `text_column`, `pair_column`, `answer_column`, `encoding` and `revision`; a reranker's `top_k`; and an NLI
    model's `candidate_labels` and `hypothesis_template`. `embed_texts` is as in `evaluate`.
    """
    options |= {"max_drop": max_drop, "confidence": confidence}
    running = RunOptions.of(device="cpu", dtype="float32", embed_texts=embed_texts)
    with as_file(task, "data", out) as file:
        return write_report(commands.speedup(model, tokenizer, file, Path(out), options, running))


def evaluate(
    model: PathLike | LoopedModel | Model,
    task: Any,
    *,
    out: PathLike | None = None,
    max_drop: float = MAX_DROP,
    confidence: float = CONFIDENCE,
    mean_depth: float | None = None,
    by_position: bool | None = None,
    readouts: Sequence[Readout] = (),
    baseline: Baseline | None = None,
    batch_size: int | None = None,
    embed_texts: bool = False,
    workers: int | None = None,
    slurm: Slurm = False,
    device: str = "auto",
    dtype: str = "auto",
    **options: Any,
) -> Summary:
    """Record, compare, diagnose, calibrate, time and report on a model. The same call again resumes.

    `model` is what `haltwise.load` takes or returns, or a `LoopedModel`. `task` is a benchmark's name, a
    file, a DataFrame or a `datasets.Dataset`.

    `out` gets the records, `policy.json`, `summary.json` and `report.html`; it is runs/MODEL-TASK by
    default. With `mean_depth`, the policy is the most accurate one within that budget, and is not certified.
    `baseline(inputs)` is your own code, which is timed beside the policy. `workers` processes share the
    recording, on Slurm if `slurm` is true or holds its options. The other `options` are the command's flags,
    such as `max_class_drop`, `loops`, `limit` and `text_column`. `by_position` is as in `compare`.
    `embed_texts` puts the texts of mistaken rows in the page and the summary.
    """
    options |= {
        "max_drop": max_drop,
        "confidence": confidence,
        "mean_depth": mean_depth,
        "by_position": by_position,
    }
    own: Json = {"batch_size": batch_size, "readouts": readouts, "baseline": baseline}
    running = RunOptions.of(
        workers=workers, slurm=slurm, device=device, dtype=dtype, embed_texts=embed_texts, **own
    )
    with as_file(task, "data", out) as file:
        return write_report(commands.evaluate(commands.evaluation(model, file, out, options, running)))


def study(
    recipe: PathLike,
    *,
    out: PathLike | None = None,
    overrides: Overrides = (),
    embed_texts: bool = False,
    workers: int | None = None,
    slurm: Slurm = False,
    device: str = "auto",
    dtype: str = "auto",
) -> Summary:
    """Run every point of a recipe's grid, and report on them together. The same call again resumes.

    `recipe` is a TOML file or a built-in name, such as "quick". `out` is runs/RECIPE by default. `overrides`
    change settings, as in {"train.steps": 1000}, or sweep them: {"grid.seed": [0, 1, 2]}. `workers` runs go
    at a time, on Slurm if `slurm` is true or holds its options. A run that fails stops no other; the
    summary's `runs` have each one's `status` and `error`. `embed_texts` is as in `evaluate`.
    """
    running = RunOptions.of(workers=workers, slurm=slurm, device=device, dtype=dtype, embed_texts=embed_texts)
    return write_report(commands.study(read_recipe(str(recipe), overrides), out, running))


def finetune(
    model: PathLike,
    task: Any,
    *,
    test: Any = None,
    out: PathLike | None = None,
    heads_only: bool = False,
    new_head: bool = False,
    max_drop: float = MAX_DROP,
    confidence: float = CONFIDENCE,
    overrides: Overrides = (),
    embed_texts: bool = False,
    workers: int | None = None,
    slurm: Slurm = False,
    device: str = "auto",
    dtype: str = "auto",
    **options: Any,
) -> Summary | None:
    """Fine-tune an encoder so that it can exit early, then certify, time and report. The same call resumes.

    `model` is an encoder's hub name or folder. `task` is a table of texts and
    labels: a file, a DataFrame or a `datasets.Dataset`, as is `test`. Without labels, a model that is a
    classifier already is distilled into its earlier exits. With `heads_only` its own weights are left as they
    are. Its own head is replaced only with `new_head`.

    By default the model is fine-tuned ordinarily, and its exits are certified against that. `against` may
    name your present model instead, or the column that holds its answers.

    `out` is runs/MODEL-TASK by default, and `load` opens it. `overrides` change or sweep settings, as in
    `study`; a grid's runs each get a folder in `out`. The other `options` are `max_class_drop`, `against`,
    `text_column`, `pair_column`, `answer_column`, `classes`, `encoding` and `revision`. `embed_texts` is as
    in `evaluate`.

    With `heads_only`, `model` may also be a Llama-style language model, and `task` a text file or a folder of
    them. Each exit then gets a lens: a small map in front of the shared head, distilled from the last layer.

    Under torchrun, the main process returns the summary, and the others None.
    """
    options |= {
        "heads_only": heads_only,
        "new_head": new_head,
        "max_drop": max_drop,
        "confidence": confidence,
    }
    running = RunOptions.of(workers=workers, slurm=slurm, device=device, dtype=dtype, embed_texts=embed_texts)
    with as_file(task, "data", out) as task, as_file(test, "test", out) as test:
        done = commands.finetune(
            commands.finetuning(model, task, test, out, overrides, options), out, running
        )
    return done and write_report(done)


def report(
    source: PathLike | Pair | Mapping[str, Pair],
    *,
    out: PathLike | None = None,
    max_drop: float = MAX_DROP,
    confidence: float = CONFIDENCE,
    max_class_drop: float | None = None,
    against: Literal["last", "best"] = "last",
    by_position: bool | None = None,
    embed_texts: bool = False,
) -> Summary:
    """Write the page that a study gets, for any records; or write a folder's page again from its summary.

    `source` is a (validation, test) pair, a dict of such pairs by the models' names, or a folder. A record
    may be given as its file. `out` gets `report.html`, `summary.json`, and each model's `NAME/policy.json`.
    The limits are as in `calibrate`. `embed_texts` puts a folder's mistaken rows in its page.
    """
    limits = {"max_drop": max_drop, "confidence": confidence, "max_class_drop": max_class_drop}
    settings = limits | {"against": against, "by_position": by_position}
    return write_report(commands.report(source, out, settings, embed_texts=embed_texts))


def export(
    run: PathLike | LoopedModel | Model,
    *,
    out: PathLike,
    policy: Policy | PathLike | None = None,
    int8: bool = False,
    inputs: Any = None,
    task: Any = None,
    max_drop: float | None = None,
    confidence: float | None = None,
    max_class_drop: float | None = None,
    against: Literal["last", "best"] | Trajectories | None = None,
    force: bool = False,
    **options: Any,
) -> Export:
    """Write a model and its policy as one ONNX graph that exits early by itself.

    `run` is a fine-tuning's folder, whose own policy is the default. With a `policy` it may also be any
    encoder that classifies, a TRM, an HRM, or a `LoopedModel` whose input and state are tensors. Those last
    are traced on the examples `inputs`, or on those in `task`. `out` gets `model.onnx`, any `tokenizer.json`,
    the certificate and a README. `int8` quantises the weights. The other `options` name `task`'s columns.

    A policy whose certificate does not cover the export is certified again, on the run's validation rows if
    those certified it, or on the table `task`. So is one that is given new limits, as in `calibrate`.
    `force` exports it as it is instead, uncertified.
    """
    import_exporter()
    from haltwise.experiments.export import export
    from haltwise.experiments.shipping import Terms

    limits = {"max_drop": max_drop, "confidence": confidence, "max_class_drop": max_class_drop}
    given = {name: value for name, value in limits.items() if value is not None}
    loaded = Policy.load(policy) if isinstance(policy, str | os.PathLike) else policy
    with as_file(task, "data", out) as file:
        terms = Terms(file and Path(file), given, against, force)
        return export(
            run, Path(out), loaded, terms, int8=int8, inputs=inputs, reading=TextColumns.parse(options)
        )
