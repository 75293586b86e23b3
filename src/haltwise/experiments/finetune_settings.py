"""The defaults of a fine-tuning, which follow from its model and its data."""

import math
from pathlib import Path

from haltwise.analysis.calibrate import examples_needed
from haltwise.inference.inputs.texts import classes_of
from haltwise.inference.loading import locate_language_model
from haltwise.models.encoder.checkpoint import exits_of, longest_of, unsupported_head
from haltwise.models.encoder.config import EncoderConfig
from haltwise.models.lm.checkpoint import build
from haltwise.models.lm.llama import Llama
from haltwise.models.registry import Pretrained, PretrainedDecoder
from haltwise.tasks.base import Dataset
from haltwise.tasks.classification import Classification
from haltwise.tasks.tables.labels import find_classes, has_labels, label_numbers, missing_marks
from haltwise.training.objectives import OBJECTIVES
from haltwise.training.optimisers import TrainSettings
from haltwise.utils.errors import InputError, error_context, log
from haltwise.utils.storage import Json

EPOCHS = 5
LOOPS = 6  # of a looped model that is trained to exit early
FEWEST_STEPS, MOST_EPOCHS = 400, 20  # a small file gets more epochs
HEAD_STEPS = 5000  # with a frozen model, whose steps take milliseconds
MOST_HELD_OUT = 5000


def defaults(
    task: Classification,
    model: Pretrained,
    folder: Path,
    objective: Json,
    train: TrainSettings,
    max_drop: float,
    confidence: float,
) -> dict[str, Json]:
    """The default settings by table, given those that the user chose. `folder` has the checkpoint."""
    config = EncoderConfig.read(folder / "config.json")
    with error_context(task.table):
        classes, keeps_head = _classes(task, folder, bool(model.new_head))
    data = task.model_copy(update={"classes": classes}).read()
    kind = objective.get("kind", "distil" if data.labels.numbers is None else "fixed")
    splits: Json = {"classes": classes} | _held_out(task, data, max_drop, confidence)
    rows = len(data) - splits["validation_examples"] - (splits["test_examples"] or 0)
    changes = model.model_fields_set & {"loops", "dropout", "heads", "block"} | task.model_fields_set & {
        "token_dropout"
    }
    if model.frozen and changes:
        raise InputError(
            f"--heads-only gives the unchanged model a head for each depth, so leave out {min(changes)}"
        )
    early, distils = OBJECTIVES[kind].has_early_losses, OBJECTIVES[kind].distils
    # A classifier's own head was trained at its own last loop, so that model keeps its depth.
    is_new = not model.frozen and not keeps_head
    loops = config.num_hidden_layers
    if "loops" in model.model_fields_set:
        loops = config.with_depth(model.loops).num_hidden_layers
    elif is_new and early and config.num_hidden_groups == 1:
        loops = min(loops, LOOPS)
    shared = not model.frozen and (config.is_looped or not early)
    # Leaving a word out of a pair often changes its label.
    perturbed = not model.frozen and "pair" not in task.table.columns
    own = exits_of(folder)
    is_renamed = keeps_head and own is not None and own.class_names != classes
    heads = {
        "heads": "shared" if shared else "each",
        "new_head": False if is_renamed else model.new_head or None,
    }
    return {
        "task": splits | {"token_dropout": 0.1 if perturbed else 0.0},
        "model": {"loops": loops, "block": longest_of(folder)} | heads,
        "objective": {"kind": kind, "smoothing": 0.0 if distils else 0.1}
        | ({} if model.frozen else {"last": 0.3, "sampling": 0.7}),
        "train": _train(train, config.hidden_size, loops, max(rows, 1), model.frozen),
    }


def lens_defaults(model: PretrainedDecoder) -> dict[str, Json]:
    """The default settings by table, for the lenses of a language model."""
    config = locate_language_model(model.source, model.revision) / "config.json"
    if not isinstance(network := build(config), Llama):
        raise InputError(
            f"{model.source} is a {type(network).__name__}, whose loops already share one trained head; only "
            f"a Llama-style model needs lenses. Use haltwise evaluate on it as it is"
        )
    network = build(config, exits=model.exits)
    if network.loops < 2 or model.block > network.context_length:
        raise InputError(
            f"lenses need an exit before the last layer, and a model.block of at most "
            f"{network.context_length:,}"
        )
    sizes = {"loops": network.loops, "exits": network.depths, "width": network.embeddings.shape[1]}
    rates = {"optimiser": "muon", "muon_lr": 0.03, "lr": 0.003, "weight_decay": 0.0, "warmup": 5}
    schedule = {"decay": "linear", "final_lr_share": 0.0, "compile": False, "log_every": 10}
    return {
        "task": {"held_out_texts": 32},
        "model": sizes | {"block": min(128, network.context_length)},
        "objective": {"kind": "distil"},
        "train": {"steps": 200, "batch": 2} | rates | schedule,
        "analysis": {"fit_gates": False},
    }


def _held_out(task: Classification, data: Dataset, max_drop: float, confidence: float) -> Json:
    """How many different texts are held out."""
    # A looser certificate never changes the split, so that it can be tried without training again.
    needed = max(examples_needed(max_drop, confidence), examples_needed(0.01, 0.95))
    count = len(set(data.groups))
    # Twice what is needed allows a few mistakes; with no more than that, one is enough to fail.
    validation = min(max(min(0.15 * count, MOST_HELD_OUT), 2 * needed), 0.4 * count)
    worthwhile = validation >= examples_needed(0.05, 0.95)
    validation = task.validation_examples or math.ceil(validation if worthwhile else 0.2 * count)
    test = None if task.test else task.test_examples or math.ceil(min(0.1 * count, MOST_HELD_OUT))
    return {"validation_examples": validation, "test_examples": test}


def _train(given: TrainSettings, width: int, loops: int, rows: int, frozen: bool) -> Json:
    def chosen(name: str, default: float) -> float:
        return getattr(given, name) if name in given.model_fields_set else default

    if {"steps", "epochs"} <= given.model_fields_set:
        raise InputError("give train.steps or train.epochs, not both")
    batch = chosen("batch", 32)
    epochs = given.epochs or min(max(EPOCHS, FEWEST_STEPS * batch / rows), MOST_EPOCHS)
    steps = chosen("steps", HEAD_STEPS if frozen and not given.epochs else math.ceil(epochs * rows / batch))
    lr = 2e-4 * min(1, 384 / width) * min(1, 6 / loops)  # a wider or a deeper model needs smaller steps
    return {
        "batch": batch,
        "steps": steps,
        "lr": float(f"{lr:.1g}"),
        "head_lr": 2e-3,
        "warmup": steps // 10,
        "decay": "linear",
        "final_lr_share": 0.0,
        "weight_decay": 0.01,
        "compile": False,
        "log_every": max(1, steps // 40),
    }


def _classes(task: Classification, folder: Path, new_head: bool) -> tuple[tuple[str, ...], bool]:
    """The classes in the order of the labels' numbers, and whether the checkpoint's own head has them."""
    table, given = task.table, task.classes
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
