"""The defaults of a fine-tuning, which follow from its model and its data."""

import math
from contextlib import suppress
from pathlib import Path

from haltwise.analysis.calibrate import examples_needed
from haltwise.analysis.options import CONFIDENCE, MAX_DROP
from haltwise.core.tasks import ENCODER_TASKS, TaskName
from haltwise.experiments.settings import AnalysisSettings
from haltwise.experiments.sources.trained import local_or_hub
from haltwise.inference.inputs.texts import classes_of, with_copies_joined
from haltwise.models.encoder.checkpoint import (
    config_of,
    exits_of,
    locate_encoder,
    longest_of,
    tokenizer_of,
    unsupported_head,
)
from haltwise.models.encoder.config import EncoderConfig
from haltwise.models.encoder.wrapped_config import WrappedConfig
from haltwise.models.registry import Pretrained
from haltwise.tasks.base import Dataset
from haltwise.tasks.classification import READERS, Classification
from haltwise.tasks.tables.labels import find_classes, has_labels, label_numbers, missing_marks
from haltwise.tasks.tables.reader import sample_table
from haltwise.tasks.tags import with_continuations
from haltwise.training.objectives import OBJECTIVES, AnyObjective, FixedPrior
from haltwise.training.optimisers import TrainSettings
from haltwise.utils.config import Settings
from haltwise.utils.errors import InputError, error_context, log
from haltwise.utils.storage import Json

EPOCHS = 5
LOOPS = 6  # of a looped model that is trained to exit early
FEWEST_STEPS, MOST_EPOCHS = 400, 20  # a small file gets more epochs
HEAD_STEPS = 5000  # with a frozen model, whose steps take milliseconds
WHOLE_MODEL_PRIOR: Json = {"last": 0.3, "sampling": 0.7}  # where more than the heads is trained
MANY_CLASSES = 10
MOST_HELD_OUT = 5000
MOST_OF_A_FILE = 0.2  # for validation, where the rest trains an ordinary model; otherwise twice that


class _Given(Settings):
    """A fine-tuning's settings as they were given, before its model and data fill in the rest."""

    seed: int = 0
    task: Classification
    model: Pretrained
    objective: AnyObjective = FixedPrior()
    train: TrainSettings = TrainSettings()
    analysis: AnalysisSettings = AnalysisSettings()


def with_defaults(given: Json, folder: Path) -> Json:
    """All the settings, for a recipe in this folder. This reads the data, and then fetches the model."""
    point = _Given.parse(given)
    if decided := point.model.model_fields_set & {"layers", "width", "looped"}:
        raise InputError(f"model.{min(decided)} is decided by the checkpoint; leave it out")
    paths = {key: str(folder / path) for key in ("path", "test") if (path := getattr(point.task, key))}
    task = point.task.model_copy(update=paths)
    _check_is_readable(task)
    source = local_or_hub(point.model.source, folder)
    checkpoint = locate_encoder(source, point.model.revision)
    config = config_of(checkpoint)
    kind = _kind(point, task, checkpoint)
    reads_other_tables = ENCODER_TASKS[kind].reads != "mean" and kind != task.plain_kind()
    task = task.model_copy(update={"kind": kind})
    try:
        defaults = _defaults(point, task, checkpoint, given.get("objective", {}))
    except InputError as error:
        if not reads_other_tables or "kind" in point.task.model_fields_set:
            raise
        raise InputError(
            f"{error}. The checkpoint is {ENCODER_TASKS[kind].model}; to train it for another task, add "
            "--new-head"
        ) from None
    whole = given | {key: values | given.get(key, {}) for key, values in defaults.items()}
    whole["objective"]["kind"] = defaults["objective"]["kind"]
    whole["task"] |= paths | {"classes": defaults["task"]["classes"], "kind": task.kind}
    whole["model"] |= {"layers": config.inner_group_num, "width": config.hidden_size}
    whole["model"] |= {"source": source, "looped": config.is_looped}
    whole["model"] |= {"new_head": defaults["model"]["new_head"]}
    return whole


def _check_is_readable(task: Classification) -> None:
    """Refuse a bad file before a download, which shows what kind of table the model takes."""
    errors = []
    for reader in READERS.values():
        try:
            with error_context(task.path):
                sample_table(Path(task.path), reader.layout(), task)
            return
        except InputError as error:
            errors.append(error)
    raise errors[0]


def _kind(point: _Given, task: Classification, folder: Path) -> TaskName:
    """As it was given; or else as the labels plainly show it; or else as the checkpoint's own head has it."""
    if "kind" in task.model_fields_set:
        return task.kind
    own = None if point.model.new_head else exits_of(folder)
    if own is None:
        return task.plain_kind()
    kind = own.with_options(point.model).task
    return task.plain_kind() if kind == "classification" else kind


def _defaults(point: _Given, task: Classification, folder: Path, objective: Json) -> dict[str, Json]:
    """The default settings by table. `folder` has the checkpoint."""
    model = point.model
    config = config_of(folder)
    with error_context(task.table):
        find = _classes if task.kind == "classification" else _listed_classes
        classes, keeps_head = find(task, folder, bool(model.new_head))
    data = task.model_copy(update={"classes": classes}).read()
    usual = "distil" if data.labels.numbers is None else "fixed"
    kind = objective.get("kind", usual)
    if kind == "auto" and (usual == "distil" or model.frozen):  # there is no ordinary training to do
        kind = usual
    is_staged = kind == "auto"
    copies = task.copies if "copies" in task.model_fields_set else "tokens"
    if copies == "tokens":
        data = with_copies_joined(
            data, tokenizer_of(folder, model.block if "block" in model.model_fields_set else None)
        )
    splits: Json = {"classes": classes, "copies": copies} | _held_out(
        task, data, point.analysis, MOST_OF_A_FILE if is_staged else 2 * MOST_OF_A_FILE
    )
    rows = len(data) - splits["validation_examples"] - (splits["test_examples"] or 0)
    changes = model.model_fields_set & {"loops", "dropout", "heads", "block", "classifier"}
    changes |= task.model_fields_set & {"token_dropout"}
    if model.frozen and changes:
        raise InputError(
            f"--heads-only gives the unchanged model a head for each depth, so leave out {min(changes)}"
        )
    early = OBJECTIVES[kind].has_early_losses
    distils = OBJECTIVES[kind].distils
    # A classifier's own head was trained at its own last loop, so that model keeps its depth.
    is_new = not model.frozen and not keeps_head
    loops = config.num_hidden_layers
    if "loops" in model.model_fields_set:
        loops = config.with_depth(model.loops).num_hidden_layers
    elif is_new and early and config.num_hidden_groups == 1:
        loops = min(loops, LOOPS)
    shared = not model.frozen and (config.is_looped or not early)
    # Leaving a word out of a pair often changes its label.
    perturbed = not model.frozen and "pair" not in task.table.columns and task.kind != "tagging"
    own = exits_of(folder)
    is_renamed = (
        keeps_head and own is not None and (own.class_names != classes or task.kind != "classification")
    )
    heads = {
        "heads": "shared" if shared else "each",
        "classifier": is_new and is_staged,
        "head_width": config.hidden_size if is_staged else 0,
        "new_head": False if is_renamed else model.new_head or None,
    }
    return {
        "task": splits | {"token_dropout": 0.1 if perturbed else 0.0},
        "model": {"loops": loops, "block": longest_of(folder)} | heads,
        "objective": {"kind": kind, "smoothing": 0.0 if distils or task.kind == "multi-label" else 0.1}
        | ({} if model.frozen else WHOLE_MODEL_PRIOR),
        "train": _train(point.train, _learning_rate(config, loops, len(classes)), max(rows, 1), model.frozen),
    }


def _held_out(task: Classification, data: Dataset, analysis: AnalysisSettings, most: float) -> Json:
    """How many different texts are held out. Validation takes at `most` that share of them."""
    needed = max(
        examples_needed(analysis.max_drop, analysis.confidence), examples_needed(MAX_DROP, CONFIDENCE)
    )
    count = len(set(data.groups))
    # Twice what is needed allows a few mistakes; with no more than that, one is enough to fail.
    validation = min(max(min(0.15 * count, MOST_HELD_OUT), 2 * needed), most * count)
    worthwhile = validation >= examples_needed(0.05, 0.95)
    validation = task.validation_examples or math.ceil(validation if worthwhile else 0.2 * count)
    test = None if task.test else task.test_examples or math.ceil(min(0.1 * count, MOST_HELD_OUT))
    return {"validation_examples": validation, "test_examples": test}


def _learning_rate(config: EncoderConfig | WrappedConfig, loops: int, classes: int) -> float:
    """A wider or a deeper model needs smaller steps."""
    lr = 2e-4 * min(1, 384 / config.hidden_size) * min(1, 6 / loops)
    if config.is_looped and classes < MANY_CLASSES:
        lr *= 0.4  # at the full rate, ALBERT can collapse into giving every text one answer
    return float(f"{lr:.1g}")


def _train(given: TrainSettings, lr: float, rows: int, frozen: bool) -> Json:
    def chosen(name: str, default: float) -> float:
        return getattr(given, name) if name in given.model_fields_set else default

    if {"steps", "epochs"} <= given.model_fields_set:
        raise InputError("give train.steps or train.epochs, not both")
    batch = chosen("batch", 32)
    epochs = given.epochs or min(max(EPOCHS, FEWEST_STEPS * batch / rows), MOST_EPOCHS)
    steps = chosen("steps", HEAD_STEPS if frozen and not given.epochs else math.ceil(epochs * rows / batch))
    return paced(steps) | {
        "batch": batch,
        "lr": lr,
        "head_lr": 2e-3,
        "decay": "linear",
        "final_lr_share": 0.0,
        "weight_decay": 0.01,
        "compile": False,
    }


def paced(steps: float) -> Json:
    """The steps, with the settings that follow from their number."""
    return {"steps": steps, "warmup": steps // 10, "log_every": max(1, steps // 40)}


def _listed_classes(task: Classification, folder: Path, new_head: bool) -> tuple[tuple[str, ...], bool]:
    """`_classes` for the tasks whose labels are lists, or that have none."""
    exits = None if new_head else exits_of(folder)
    if task.kind in ("reranking", "zero-shot"):
        return (), True
    if exits and exits.task == task.kind:
        own = classes_of(exits).renamed(task.classes or task.table.class_names)
        with suppress(InputError):  # a label that it lacks
            task.reader.from_table(task.table, own, task.classes)
            return task.classes or own.names, True
    classes = task.classes or task.reader.find_classes(task.table)
    return with_continuations(classes) if task.kind == "tagging" else classes, False


def _classes(task: Classification, folder: Path, new_head: bool) -> tuple[tuple[str, ...], bool]:
    """The classes in the order of the labels' numbers, and whether the checkpoint's own head has them."""
    table = task.table
    given = task.classes
    exits = None if new_head else exits_of(folder)
    if exits is None:
        if not has_labels(table) and not given:
            found = None if new_head else unsupported_head(folder)
            lacks = f"has {found}, which is not supported" if found else "has no classifier to learn from"
            raise InputError(
                f"has no labels, and the model {lacks}. Name the labels' column with --answer-column, or "
                "start from a model that gives a text one class"
            )
        return given or find_classes(table), False
    own = classes_of(exits)
    if own.are_unnamed and (given or table.class_names):
        own = own.renamed(given or table.class_names)
    if given:
        place_of = own.by_name(given)
        fits = len(given) == len(own.names) == len(set(place_of.values()))
        return (tuple(own.names[place_of[name]] for name in given), True) if fits else (given, False)
    labels = set(table.different_labels) - missing_marks(table.different_labels)
    if labels <= own.by_name(labels).keys():
        return own.names, True
    number_of = own.number_of(table)
    if labels - number_of.keys() or len(set(number_of.values())) < len(own.names):
        return find_classes(table), False
    log.warning(
        f"the labels are taken as the numbers of the model's classes ({', '.join(own.names):.80}); if they "
        "mean something else, name them with --classes"
    )
    numbers = label_numbers(table)
    in_order = sorted(number_of, key=lambda label: numbers.get(label, number_of[label]))
    return tuple(dict.fromkeys(own.names[number_of[label]] for label in in_order)), True
