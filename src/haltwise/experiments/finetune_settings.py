"""The defaults of a fine-tuning, which follow from its model and its data."""

import math
from pathlib import Path

from haltwise.analysis.calibrate import examples_needed
from haltwise.inference.loading import locate_language_model
from haltwise.models.encoder.checkpoint import class_names_of, longest_of
from haltwise.models.encoder.config import EncoderConfig
from haltwise.models.lm.checkpoint import build
from haltwise.models.lm.llama import Llama
from haltwise.models.registry import Pretrained, PretrainedDecoder
from haltwise.tasks.classification import Classification, Texts, class_numbers
from haltwise.tasks.table import fold
from haltwise.training.objectives import OBJECTIVES
from haltwise.training.optimisers import TrainSettings
from haltwise.utils.errors import InputError, log
from haltwise.utils.storage import Json

EPOCHS = 5
LOOPS = 6  # of a looped model that is trained to exit early
FEWEST_STEPS, MOST_EPOCHS = 400, 20  # a small file gets more epochs
HEAD_STEPS = 5000  # with a frozen model, whose steps take milliseconds
MOST_HELD_OUT = 5000


def defaults(
    task: Classification,
    texts: Texts,
    model: Pretrained,
    folder: Path,
    objective: Json,
    train: TrainSettings,
    max_drop: float,
    confidence: float,
) -> dict[str, Json]:
    """The default settings by table, given those that the user chose. `folder` has the checkpoint."""
    config = EncoderConfig.read(folder / "config.json")
    kind = objective.get("kind", "fixed" if texts.labelled else "distil")
    splits = _task(task, texts, folder, max_drop, confidence)
    rows = len(texts.texts) - splits["validation_examples"] - (splits["test_examples"] or 0)
    changes = model.model_fields_set & {"loops", "dropout", "heads", "block"} | task.model_fields_set & {
        "token_dropout"
    }
    if model.frozen and changes:
        raise InputError(
            f"--heads-only gives the unchanged model a head for each depth, so leave out {min(changes)}"
        )
    early, distils = OBJECTIVES[kind].has_early_losses, OBJECTIVES[kind].distils
    # A classifier's own head was trained at its own last loop, so that model keeps its depth.
    is_new = not model.frozen and class_names_of(folder) != splits["classes"]
    loops = config.num_hidden_layers
    if "loops" in model.model_fields_set:
        loops = config.with_depth(model.loops).num_hidden_layers
    elif is_new and early and config.num_hidden_groups == 1:
        loops = min(loops, LOOPS)
    shared = not model.frozen and (config.is_looped or not early)
    # Leaving a word out of a pair often changes its label.
    perturbed = not model.frozen and "pair_column" not in texts.columns
    return {
        "task": splits | {"token_dropout": 0.1 if perturbed else 0.0},
        "model": {"loops": loops, "block": longest_of(folder), "heads": "shared" if shared else "each"},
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


def _task(task: Classification, texts: Texts, folder: Path, max_drop: float, confidence: float) -> Json:
    """The classes, and how many different texts are held out."""
    # A looser certificate never changes the split, so that it can be tried without training again.
    count, needed = (
        len(set(texts.groups())),
        max(examples_needed(max_drop, confidence), examples_needed(0.01, 0.95)),
    )
    # Twice what is needed allows a few mistakes; with no more than that, one is enough to fail.
    validation = min(max(min(0.15 * count, MOST_HELD_OUT), 2 * needed), 0.4 * count)
    worthwhile = validation >= examples_needed(0.05, 0.95)
    validation = task.validation_examples or math.ceil(validation if worthwhile else 0.2 * count)
    test = None if task.test else task.test_examples or math.ceil(min(0.1 * count, MOST_HELD_OUT))
    classes = _classes(task.classes, texts, class_names_of(folder))
    return {"classes": classes, "validation_examples": validation, "test_examples": test}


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


def _classes(given: tuple[str, ...], texts: Texts, own: tuple[str, ...] | None) -> tuple[str, ...]:
    """The `given` classes or else the labels, under the model's own names if they are its classes."""
    if given:
        return own if own and [*map(fold, given)] == [*map(fold, own)] else _new(given, own)
    if not texts.labelled:
        if own is None:
            raise InputError(
                f"{texts.file}: has no labels, and the model has no classifier to learn from. Name the "
                "labels' column with --answer-column, or start from a fine-tuned classifier"
            )
        return own
    labels, number_of = texts.class_names(), class_numbers(own or (), numbered=True)
    numbers = {number_of.get(label, number_of.get(fold(label))) for label in labels}
    by_number = labels[0].isdecimal() and labels[0] not in (own or ())
    if own is None or None in numbers or (by_number and len(numbers) < len(own)):
        return _new(labels, own)
    if by_number:
        log.warning(
            f"the labels are taken as the numbers of the model's classes ({', '.join(own):.80}); if they "
            "mean something else, name them with --classes"
        )
    return own


def _new(classes: tuple[str, ...], own: tuple[str, ...] | None) -> tuple[str, ...]:
    if own:
        log.warning(
            f"these classes are not the model's ({', '.join(own):.80}), so it gets a new head. To keep its "
            "own and ignore the labels, give --answer-column none"
        )
    return classes
