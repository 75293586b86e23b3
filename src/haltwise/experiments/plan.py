"""The runs that a recipe asks for: their settings, checked, and their names."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, Self, TypeVar

from pydantic import Field, model_validator

from haltwise.experiments import finetune_settings
from haltwise.experiments.folder import RunFolder, differences
from haltwise.experiments.recipe import PATHS, Point, Recipe
from haltwise.inference.options import LoadOptions
from haltwise.inference.own_model import new_module
from haltwise.models.encoder.checkpoint import locate_encoder
from haltwise.models.encoder.config import EncoderConfig
from haltwise.models.registry import AnyModel, OwnModel, Pretrained, PretrainedDecoder, Transformer
from haltwise.tasks.arrays import Arrays
from haltwise.tasks.base import Task
from haltwise.tasks.classification import Classification
from haltwise.tasks.multiple_choice.benchmarks import BENCHMARKS
from haltwise.tasks.options import ReadOptions
from haltwise.tasks.registry import TASKS
from haltwise.tasks.text import Text
from haltwise.training.objectives import AnyObjective, FixedPrior, slug
from haltwise.training.optimisers import FREE_TO_CHANGE, TrainSettings
from haltwise.utils.config import SettingError, Settings
from haltwise.utils.errors import InputError, error_context, log, unknown
from haltwise.utils.imports import is_reference
from haltwise.utils.storage import Json, read_json

SHORTEST_TEXT_BLOCK = 8
METRICS = {"none": "acc", "characters": "acc_norm"}  # lm-evaluation-harness's name for each normalisation
RESULTS = (
    "model",
    "state.safetensors",
    "validation.safetensors",
    "test.safetensors",
    "analysis.json",
)  # of training

Rate = Annotated[float, Field(gt=0, lt=1)]


class AnalysisSettings(Settings):
    """A recipe's [analysis] table."""

    max_drop: Rate = 0.01
    confidence: Rate = 0.95
    certify: bool = True
    # For D@X. By default they follow the accuracy that the runs reach.
    targets: tuple[Annotated[float, Field(gt=0, le=1)], ...] | None = Field(None, min_length=1)
    fit_gates: bool = True  # whether gates and probes are fitted to the frozen trajectory
    against: Literal["last", "best"] = "last"
    by_position: bool | None = None


class RunSettings(Settings):
    """All that decides a trained run."""

    seed: int = Field(0, ge=0, lt=2**32)  # of the weights and the training batches
    task: Annotated[Task, TASKS]
    start: str | None = None  # a checkpoint in Ouro's format, which training on text goes on from
    model: AnyModel = Transformer()
    objective: AnyObjective = FixedPrior()
    train: TrainSettings = TrainSettings()
    analysis: AnalysisSettings = AnalysisSettings()

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        self.objective.check_loops(self.model.loops)
        if self.start and not isinstance(self.task, Text):
            raise ValueError('start applies only to task.name = "text"')
        if isinstance(self.task, Classification) != isinstance(self.model, Pretrained):
            raise ValueError('task.name = "classification" and model.name = "encoder" go together')
        if isinstance(self.task, Arrays) != isinstance(self.model, OwnModel):
            raise ValueError('task.name = "arrays" and model.name = "own" go together')
        if self.objective.gate == "own" and not isinstance(self.model, OwnModel):
            raise ValueError('objective.gate = "own" applies only to model.name = "own"')
        if isinstance(self.model, PretrainedDecoder):
            if not isinstance(self.task, Text) or not self.objective.distils or self.start:
                raise ValueError(
                    "a language model's lenses are distilled on text: leave the task's and the objective's "
                    "kinds out"
                )
        elif self.objective.distils and not isinstance(self.model, Pretrained):
            raise ValueError(
                f"the objective {self.objective.kind} applies only to fine-tuning a pretrained model"
            )
        given = [key for key in ("head_lr", "epochs") if getattr(self.train, key)]
        if given and not isinstance(self.model, Pretrained):
            raise ValueError(f"train.{given[0]} applies only to fine-tuning an encoder")
        return self


class EvaluationSettings(LoadOptions, ReadOptions):
    """A recipe's [evaluate] table, whose keys are the flags of `haltwise evaluate`."""

    model: str = Field(min_length=1)
    task: str = Field(min_length=1)
    max_drop: Rate = 0.01
    confidence: Rate = 0.95
    mean_depth: float | None = Field(None, ge=1)
    by_position: bool | None = None

    @property
    def loading(self) -> LoadOptions:
        return LoadOptions.parse(self.model_dump(include=set(LoadOptions.model_fields)))

    @property
    def reading(self) -> ReadOptions:
        return ReadOptions.parse(self.model_dump(include=set(ReadOptions.model_fields)))

    @property
    def model_name(self) -> str:
        if is_reference(self.model):
            return Path(self.model.rpartition(":")[0]).name.removesuffix(".py")
        return Path(self.model).resolve().name


class _EvaluationPoint(Settings):
    evaluate: EvaluationSettings


class _FinetuningPoint(Settings):
    """A fine-tuning's settings as they were given, before its model and data fill in the rest."""

    seed: int = 0
    task: Classification
    model: Pretrained
    objective: AnyObjective = FixedPrior()
    train: TrainSettings = TrainSettings()
    analysis: AnalysisSettings = AnalysisSettings()


S = TypeVar("S", RunSettings, EvaluationSettings)


@dataclass(frozen=True)
class Run(Generic[S]):
    """A planned run. An experiment's runs share a task and a model, and a variant's all but a seed."""

    name: str  # of its folder
    experiment: str
    variant: str
    settings: S
    recipe: str | None = None  # the hash of the built-in recipe that gave these settings


def plan_runs(recipe: Recipe) -> list[Run[Any]]:
    """Points that differ only in what their objective ignores, such as β without a gate, are one run."""
    runs: dict[str, Run[Any]] = {}
    with error_context(recipe.source):
        for point in recipe.points:
            try:
                run: Run[Any] = _evaluation(point, recipe) if recipe.evaluates else _training(point, recipe)
            except SettingError as error:
                if error.wants_list and error.key in point.swept:
                    raise InputError(
                        f"{error}; a grid sweeps each list, so put this one inside another: {error.key} = "
                        "[[...]]"
                    ) from None
                raise
            if runs.setdefault(run.name, run).settings != run.settings:
                raise InputError(f"two different runs would be called {run.name}; give each [[grid]] a name")
    return list(runs.values())


def with_stored_settings(
    runs: Sequence[Run[RunSettings]], paths: Sequence[Path], recipe: Recipe
) -> list[Run[RunSettings]]:
    """The runs, as their folders store them if another release's form of this built-in recipe began those."""
    folders = [RunFolder(path) for path in paths]
    if recipe.fingerprint is None or not any(
        (each.path / name).exists() for each in folders for name in RESULTS
    ):
        return list(runs)
    kept = []
    for run, folder in zip(runs, folders, strict=True):
        if folder.manifest.exists():
            stored, began = stored_settings(folder), read_json(folder.manifest, "run").get("recipe")
            changes = changed_training(stored.model_dump(mode="json"), run.settings.model_dump(mode="json"))
            is_alike = stored.model.name == run.settings.model.name  # a stored file must never name the code
            if (
                is_alike
                and began != recipe.fingerprint
                and changes
                and not changes.keys() & recipe.overridden
            ):
                log.warning(
                    f"{recipe.name} differs from the settings stored in these runs' folders, which are kept"
                )
                run = replace(run, settings=_with_todays_files(stored, run.settings), recipe=began)
        kept.append(run)
    return kept


def _with_todays_files(stored: RunSettings, today: RunSettings) -> RunSettings:
    """Stored settings that read the files which are named now, so that a change of those is still refused."""
    changes: Json = {"analysis": today.analysis}
    for table, _, key in (path.partition(".") for path in PATHS):
        part, now = changes.get(table, getattr(stored, table)), getattr(today, table)
        if not key or (hasattr(part, key) and hasattr(now, key)):
            changes[table] = part.model_copy(update={key: getattr(now, key)}) if key else now
    return stored.model_copy(update=changes)


def stored_settings(folder: RunFolder) -> RunSettings:
    try:
        stored = read_json(folder.manifest, "run")
        with error_context(folder.manifest):
            if "settings" not in stored:
                raise InputError("settings is missing")
            return RunSettings.parse(stored["settings"])
    except InputError as error:
        raise InputError(f"{error}; restore that file, or delete its folder to train again") from None


def changed_training(old: Json, new: Json) -> dict[str, str]:
    """The settings that differ and decide what a run learns. A file may move: its contents are compared."""
    free = (*(f"train.{key}" for key in FREE_TO_CHANGE), *PATHS)
    return {
        key: text
        for key, text in differences(old, new)
        if key not in free and not key.startswith("analysis.")
    }


def list_evaluations(runs: Sequence[Run[EvaluationSettings]]) -> Json:
    """What is known of planned evaluations without reading or downloading anything."""
    listed = []
    for run in runs:
        settings, benchmark = run.settings, BENCHMARKS.get(run.settings.task)
        listed.append(
            {"name": run.name, **settings.model_dump(include={"model", "revision", "task", "limit"})}
            | {"shots": benchmark.shots if benchmark and settings.shots is None else settings.shots or 0}
            | {
                "metric": METRICS.get(
                    settings.normalisation or (benchmark.normalisation if benchmark else "")
                )
            }
        )
    return {"runs": listed}


def _training(point: Point, recipe: Recipe) -> Run[RunSettings]:
    given = point.settings
    if _names(given, "task", Classification):
        given = _for_finetuning(given, recipe.folder)
    if _names(given, "model", OwnModel):
        given = _for_own_model(given, recipe.folder)
    if _names(given, "model", PretrainedDecoder):
        given = _for_lenses(given, recipe.folder)
    settings = RunSettings.parse(given)
    if isinstance(settings.task, Text) and not isinstance(settings.model, PretrainedDecoder):
        settings = _for_text(settings, recipe.folder)
    objective, task = settings.objective, settings.task
    objective = objective.parse(objective.model_dump(exclude=objective.ignored))
    paths = {key: path for key in ("path", "test", "tokenizer") if (path := getattr(task, key, None))}
    task = task.model_copy(update={key: str(recipe.folder / path) for key, path in paths.items()})
    in_slug = {
        "seed",
        *(f"objective.{key}" for key in ("kind", "prior", "last", "gate", "beta", "tau", *objective.ignored)),
    }
    others = {
        key: f"{key.rpartition('.')[2]}{slug(value)}"
        for key, value in point.swept.items()
        if key not in in_slug
    }
    own = [others.pop(key) for key in list(others) if key.startswith("objective.")]
    experiment = "-".join(filter(None, [slug(point.experiment), *others.values()]))
    variant = "-".join(filter(None, [experiment, objective.slug, *own]))
    settings = settings.model_copy(update={"objective": objective, "task": task})
    return Run(f"{variant}-seed{settings.seed}", experiment, variant, settings, recipe.fingerprint)


def _names(given: Json, table: str, kind: type[Settings]) -> bool:
    """Whether a table of settings, which is still unchecked, names this class."""
    return (
        isinstance(values := given.get(table), dict)
        and values.get("name") == kind.model_fields["name"].default
    )


def _for_lenses(given: Json, folder: Path) -> Json:
    """All the settings for training a language model's lenses. This fetches the model."""
    with error_context("model"):
        model = PretrainedDecoder.parse(given["model"])
    decided = [f"model.{key}" for key in model.model_fields_set & {"loops", "layers", "width"}]
    decided += [f"task.{key}" for key in ("tokenizer", "vocabulary") if key in given.get("task", ())]
    decided += [f"objective.{key}" for key in ("sampling", "smoothing") if key in given.get("objective", ())]
    if decided:
        raise InputError(f"{min(decided)} does not apply to a pretrained language model; leave it out")
    local = folder / Path(model.source).expanduser()
    source = str(local) if local.exists() else model.source  # else a hub name
    defaults = finetune_settings.lens_defaults(model.model_copy(update={"source": source}))
    whole = given | {key: values | given.get(key, {}) for key, values in defaults.items()}
    whole["model"] |= {"source": source, "exits": defaults["model"]["exits"]}
    return whole


def _for_finetuning(given: Json, folder: Path) -> Json:
    """All the settings of a fine-tuning. This reads its data, and then fetches its model."""
    point = _FinetuningPoint.parse(given)
    model, analysis = point.model, point.analysis
    if decided := model.model_fields_set & {"layers", "width", "looped"}:
        raise InputError(f"model.{min(decided)} is decided by the checkpoint; leave it out")
    paths = {key: str(folder / path) for key in ("path", "test") if (path := getattr(point.task, key))}
    task, local = point.task.model_copy(update=paths), folder / Path(model.source).expanduser()
    source = str(local) if local.exists() else model.source  # else a hub name
    task.table  # noqa: B018  # a bad file is refused before a download
    checkpoint = locate_encoder(source, model.revision)
    config = EncoderConfig.read(checkpoint / "config.json")
    defaults = finetune_settings.defaults(
        task,
        model,
        checkpoint,
        given.get("objective", {}),
        point.train,
        analysis.max_drop,
        analysis.confidence,
    )
    whole = given | {key: values | given.get(key, {}) for key, values in defaults.items()}
    whole["task"] |= paths | {"classes": defaults["task"]["classes"]}
    whole["model"] |= {"layers": config.inner_group_num, "width": config.hidden_size}
    whole["model"] |= {"source": source, "looped": config.is_looped}
    whole["model"] |= {"new_head": defaults["model"]["new_head"]}
    return whole


def _for_own_model(given: Json, folder: Path) -> Json:
    """The settings with the model's own gate and, by default, its number of loops. This imports its code."""
    model, objective = given["model"], given.get("objective", {})
    decided = [f"model.{key}" for key in model.keys() & {"layers", "width", "block"}]
    if isinstance(objective, dict):  # anything else is refused when the settings are parsed
        objective = {"gate": "own"} | objective
        decided += [] if objective["gate"] == "own" else ["objective.gate"]
    if decided:
        raise InputError(f"{min(decided)} is decided by your model's function; leave it out")
    with error_context("model"):
        source = OwnModel.parse(model).source
    source = str(folder / source) if ".py:" in source else source
    model = {"loops": new_module(source, None, 0).loops} | model | {"source": source}
    return given | {"model": model, "objective": objective}


def _for_text(settings: RunSettings, folder: Path) -> RunSettings:
    """Settings for Ouro's architecture, which leaves fewer of them open; a checkpoint leaves fewer still."""
    model, start, given = settings.model, settings.start, settings.task.model_fields_set
    sizes = set() if start else {"layers", "heads", "width", "inner", "rope_base", "tied"}
    decided = [f"model.{key}" for key in model.model_fields_set - {"loops", "block"} - sizes]
    if start or "tokenizer" in given:
        decided += [
            f"task.{key}" for key in given & ({"vocabulary", "tokenizer"} if start else {"vocabulary"})
        ]
    if decided:
        decider = (
            "the checkpoint that training starts from" if start else "Ouro's architecture or the tokenizer"
        )
        raise InputError(f"{min(decided)} is decided by {decider}; leave it out")
    if start and "loops" not in model.model_fields_set:
        raise InputError("with start, set model.loops to the number of loops to train; Ouro's own is 4")
    if settings.objective.gate_kind == "mlp":
        raise InputError('Ouro\'s format has room for a linear gate only; set objective.gate = "linear"')
    if model.block < SHORTEST_TEXT_BLOCK:
        raise InputError(f"model.block must be at least {SHORTEST_TEXT_BLOCK} for text, not {model.block}")
    ouro = {"mlp": "swiglu", "positions": "rope", "bias": False, "norm_between": True}
    start = str(folder / start) if start and (folder / start).exists() else start  # else a hub name
    return settings.model_copy(update={"model": Transformer.parse(model.model_dump() | ouro), "start": start})


def _evaluation(point: Point, recipe: Recipe) -> Run[EvaluationSettings]:
    """Its experiment is its grid's name, or else its model's."""
    settings, folder = _EvaluationPoint.parse(point.settings).evaluate, recipe.folder
    changes: Json = {"data": settings.data and folder / settings.data.expanduser()}
    local = folder / Path(settings.model).expanduser()
    if local.is_dir() or (is_reference(settings.model) and ".py:" in settings.model):
        changes |= {"model": str(local), "revision": None}  # the recipe's revision is of its hub name
    if Path(settings.task).suffix:
        changes["task"] = str(folder / settings.task)
    elif settings.task not in BENCHMARKS and not local.is_dir():
        raise unknown("benchmark", settings.task, BENCHMARKS)
    settings = settings.model_copy(update=changes)
    by_model = not point.experiment or "evaluate.model" in point.swept
    label = "-".join(filter(None, [point.experiment, settings.model_name if by_model else ""]))
    named = ("evaluate.model", "evaluate.task")
    others = [f"{key.rpartition('.')[2]}{value}" for key, value in point.swept.items() if key not in named]
    name = "-".join(map(slug, [*label.split("-"), Path(settings.task).stem, *others]))
    return Run(name, label, name, settings)
