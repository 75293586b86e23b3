"""The work behind the commands and their Python twins: plan the jobs, run them, and store their summary."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from haltwise.analysis.options import Guarantee
from haltwise.core.labels import check_class_names
from haltwise.core.trajectories import Trajectories, load_for_analysis
from haltwise.experiments.audit import WORK
from haltwise.experiments.driver import run
from haltwise.experiments.estimate import estimate_training
from haltwise.experiments.folder import RUN, RunFolder
from haltwise.experiments.job import Job
from haltwise.experiments.plan import Run, as_begun, list_evaluations, plan_runs, with_default_objective
from haltwise.experiments.publish import check_runs, claim_report, for_sharing, publish
from haltwise.experiments.recipe import Overrides, Point, Recipe, finetuning_recipe
from haltwise.experiments.settings import AnalysisSettings, EvaluationSettings, RunOptions
from haltwise.experiments.sources.existing import ExistingModel
from haltwise.experiments.sources.registry import source_of_run
from haltwise.experiments.sources.trained import TrainedModel
from haltwise.experiments.summarise import for_display, read_summary, summarise, summarise_records
from haltwise.experiments.summary import Summary
from haltwise.experiments.variants import UNNAMED
from haltwise.inference.export.session import import_exporter
from haltwise.inference.loading import LANGUAGE_MODEL, Request, find_loader
from haltwise.inference.model import Model
from haltwise.inference.options import LoadOptions
from haltwise.models.encoder.wrapped_config import as_checkpoint
from haltwise.models.options import CandidateOptions
from haltwise.paper import claims, ouro
from haltwise.paper.annotate import annotate
from haltwise.reporting.files import write_page
from haltwise.reporting.page import page_of
from haltwise.utils.config import Settings, flag, given
from haltwise.utils.errors import InputError, error_context, log, unknown
from haltwise.utils.storage import UTF8, Json, PathLike, check_out, locked

Pair = tuple[Trajectories | PathLike, Trajectories | PathLike]


class Done(NamedTuple):
    """A summary that has been stored, and whose page is still to be drawn."""

    summary: Summary
    folder: Path
    parts: Sequence["Done"] = ()  # those of its runs that have pages of their own


def write_report(done: Done) -> Summary:
    """Write `report.html` and `figures/`, from the summary alone."""
    for part in done.parts:
        write_report(part)
    shown = for_display(done.summary)
    page = page_of(shown)
    annotate(page, shown)
    write_page(page, done.folder)
    return done.summary


def study(recipe: Recipe, out: PathLike | None, options: RunOptions) -> Done:
    folder = _folder(recipe, out)
    runs = plan_runs(recipe)
    if recipe.evaluates:
        return _evaluate_all(recipe, runs, folder, options)
    if (folder / RUN.manifest).exists() and RunFolder(folder).summary.exists():
        raise InputError(f"{folder} holds a single run and its report; use another --out")
    done = _train(recipe, runs, [folder / each.name for each in runs], folder, options)
    assert done
    return done


def finetune(recipe: Recipe, out: PathLike | None, options: RunOptions) -> Done | None:
    """A single run has the folder to itself. Under torchrun, only the main process gets a result."""
    folder = _folder(recipe, out)
    runs = plan_runs(recipe)
    if len(runs) > 1:
        return study(recipe, out, options)
    other = min(folder.glob(f"*/{RUN.manifest}"), default=None)
    if other and not (folder / RUN.manifest).exists():
        raise InputError(f"{folder} holds a grid of runs, such as {other.parent}; use another --out")
    return _train(recipe, runs, [folder], folder, options)


def train(
    recipe: Recipe, name: str | None, out: Path | None, options: RunOptions
) -> tuple[str, RunFolder] | None:
    """Train and record one of a recipe's runs. Returns its name and folder, in the main process."""
    if recipe.evaluates:
        raise InputError(f"{recipe.source} evaluates models and trains none; run it with haltwise study")
    runs = {each.name: each for each in plan_runs(recipe)}
    if name is None:
        name = next(iter(runs))
        if len(runs) > 1:
            log.info(f"{recipe.source} has {len(runs)} runs; training the first, {name}. --run picks another")
    if name not in runs:
        raise unknown("run", name, runs)
    folder = out or Path("runs", recipe.name, name)
    check_out(folder, folder=True)
    _, (source,) = _checked_sources(recipe, [runs[name]], [folder], options)
    return (name, source.folder) if run([Job(source)], folder, options, until="record") else None


def plan(recipe: Recipe, out: Path | None, options: RunOptions) -> Json:
    """A study's runs, with an estimate of what their training costs. Nothing is written."""
    folder = _folder(recipe, out)
    runs = plan_runs(recipe)
    if recipe.evaluates:
        return list_evaluations(runs)
    return estimate_training(
        _checked_sources(recipe, runs, [folder / each.name for each in runs], options)[1]
    )


def evaluation(
    model: Any, task: PathLike, out: PathLike | None, settings: Json, options: RunOptions
) -> ExistingModel:
    """The source that `evaluate`'s arguments stand for."""
    loaded = None if isinstance(model, str | Path) else model if isinstance(model, Model) else Model(model)
    name = str(model) if loaded is None else type(loaded.module).__name__
    parsed = EvaluationSettings.parse(settings | {"model": name, "task": str(task)})
    folder = Path(out or Path("runs", f"{parsed.model_name}-{Path(task).stem}"))
    check_out(folder, folder=True)
    return ExistingModel(parsed, folder, options, loaded)


def evaluate(source: ExistingModel) -> Done:
    if source.options.slurm is None:
        source.check_folder()
    elif source.is_checkpoint:  # the user's own model may need a GPU that only a cluster's job has
        source.check()
    run([Job(source)], source.folder.path, source.options)
    return _publish_evaluation(source, source.settings.model_name)


def finetuning(
    model: PathLike,
    task: PathLike,
    test: PathLike | None,
    out: PathLike | None,
    overrides: Overrides,
    options: Json,
) -> Recipe:
    """The recipe that `finetune`'s arguments stand for."""
    if not isinstance(model, str | Path):
        raise InputError(f"the model must be a name or a path, not a {type(model).__name__}")
    options = {key: value for key, value in options.items() if value is not None}
    guarantee = Guarantee.parse(_pop_fields(options, Guarantee))
    classes = options.pop("classes", ())
    if len(classes):
        options["classes"] = check_class_names(classes)
    source = {"source": str(model), "revision": options.pop("revision", None)}
    heads_only = options.pop("heads_only", False)
    head = {"new_head": True} if options.pop("new_head", False) else {}
    parts = {
        "model": {"name": "encoder", "frozen": heads_only, **source, **head},
        "task": {"name": "classification", "path": str(task), "test": test and str(test), **options},
    }
    if find_loader(Request(model, LoadOptions(revision=source["revision"]))) is LANGUAGE_MODEL:
        if not heads_only:
            raise InputError(
                f"{model} is a language model, not an encoder. Add --heads-only to train its exits on a text "
                f"file"
            )
        encoding = {"encoding": options.pop("encoding", UTF8)}
        if unused := [*options, *head, *(["test"] if test else [])]:
            raise InputError(
                f"{flag(unused[0])} does not apply to a language model, which trains on plain text"
            )
        parts = {
            "model": {"name": "decoder", **source},
            "task": {"name": "text", "path": str(task), **encoding},
        }
    name = Path(model).resolve().name
    content = {
        "description": f"{name} fine-tuned on {Path(task).name}.",
        **parts,
        "analysis": given(guarantee),
    }
    recipe = finetuning_recipe(f"{name}-{Path(task).stem}", content, overrides)
    return recipe if heads_only else with_default_objective(recipe, _folder(recipe, out))


def speedup(model: Any, tokenizer: Any, task: PathLike, out: Path, chosen: Json, options: RunOptions) -> Done:
    """One job, whose folder lies in that of its export. `chosen` has its limits and columns."""
    import_exporter()
    from haltwise.experiments.export import check_destination  # these import the onnx extra
    from haltwise.experiments.sources.speedup import Speedup

    check_destination(out)
    claim_report(out, "study")
    chosen = {key: value for key, value in chosen.items() if value is not None}
    guarantee = Guarantee.parse(_pop_fields(chosen, Guarantee))
    if guarantee.against != "last":
        raise InputError("against does not apply: the reference is the model that you give")
    ranked = _pop_fields(chosen, CandidateOptions)
    with as_checkpoint(model, tokenizer, out) as checkpoint:
        name = Path(checkpoint).resolve().name
        revision = chosen.pop("revision", None)
        content = {
            "model": {"name": "encoder", "source": str(checkpoint), "revision": revision} | ranked,
            "task": {"name": "classification", "path": str(task)} | chosen,
            "analysis": dict(guarantee) | {"fit_gates": False},
        }
        source = Speedup(Speedup.complete(content, Path.cwd()), out / WORK, options)
        source.check()
        log.info(source.describe_data())
        run([Job(source)], source.folder.path, options)
    planned = Run(WORK, "", WORK, source.settings, Point("", {}, {}))
    description = f"{name}, sped up on {Path(task).name}."
    summary = summarise("study", name, description, [planned], {WORK: source.folder})
    return _publish(
        replace(summary, caution=source.caution(has_ordinary=True) or None), out, options.embed_texts
    )


def report(source: Any, out: PathLike | None, settings: Json, *, embed_texts: bool) -> Done:
    analysis = AnalysisSettings.parse(settings)
    if isinstance(source, str | Path):
        folder = Path(source)
        if folder.is_file():
            raise InputError(f"{source}: give the validation record and the test record, or a study's folder")
        if out is not None or analysis != AnalysisSettings():
            raise InputError(
                f"{source}: a folder's report is made in place from its summary, and takes no options. To "
                "certify under other limits, give them to the command that made the folder"
            )
        summary = read_summary(folder)
        check_runs(summary, folder)
        return Done(for_sharing(summary, folder, embed_texts=embed_texts), folder)
    models: Json = dict(source) if isinstance(source, Mapping) else {UNNAMED: source}
    if not models or not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in models.values()):
        raise InputError('give each model\'s records as a pair, as in {"mine": (validation, test)}')
    if out is None:
        raise InputError("say where the report goes, with out= or --out")
    folder = Path(out)
    check_out(folder, folder=True)
    claim_report(folder, "records")
    records: dict[str, Any] = {
        str(name): tuple(load_for_analysis(each) if isinstance(each, str | Path) else each for each in pair)
        for name, pair in models.items()
    }
    return _publish(summarise_records(records, folder, analysis), folder, embed_texts)


def _pop_fields(options: Json, settings: type[Settings]) -> Json:
    """Take the options that belong to this group of settings out of the others."""
    return {key: options.pop(key) for key in settings.model_fields if key in options}


def _folder(recipe: Recipe, out: PathLike | None) -> Path:
    folder = Path(out or Path("runs", recipe.name))
    check_out(folder, folder=True)
    return folder


def _checked_sources(
    recipe: Recipe, runs: Sequence[Run], folders: Sequence[Path], options: RunOptions
) -> tuple[list[Run], list[TrainedModel]]:
    runs = as_begun(runs, folders, recipe)
    sources = []
    for each, folder in zip(runs, folders, strict=True):
        sources.append(source_of_run(each.settings, folder, options))
        sources[-1].recipe = each.recipe
    with error_context(recipe.source):
        for source in sources:
            source.check()
        for said in dict.fromkeys(filter(None, (source.describe_data() for source in sources))):
            log.info(said)
    return runs, sources


def _train(
    recipe: Recipe, runs: Sequence[Run], folders: Sequence[Path], out: Path, options: RunOptions
) -> Done | None:
    claim_report(out, "study")
    runs, sources = _checked_sources(recipe, runs, folders, options)
    if not run([*map(Job, sources)], out, options):
        return None
    by_name = {each.name: source.folder for each, source in zip(runs, sources, strict=True)}
    summary = summarise(
        "study", recipe.name, recipe.description, runs, by_name, claims.judge if recipe.paper else None
    )
    has_ordinary = not all(each.settings.objective.has_early_losses for each in runs)
    return _publish(
        replace(summary, caution=sources[0].caution(has_ordinary) or None), out, options.embed_texts
    )


def _evaluate_all(recipe: Recipe, runs: Sequence[Run], out: Path, options: RunOptions) -> Done:
    claim_report(out, "evaluation study")
    sources = {each.name: ExistingModel(each.settings, out / each.name, options) for each in runs}
    run([*map(Job, sources.values())], out, options)
    folders = {name: source.folder for name, source in sources.items()}
    summary = summarise("evaluation study", recipe.name, recipe.description, runs, folders)
    names_in_paper = {each.name: each.experiment for each in runs}
    parts = {
        each.name: _publish_evaluation(sources[each.name], names_in_paper[each.name])
        for each in summary.finished
    }
    finished = {each.name: replace(each, paper=parts[each.name].summary.paper) for each in summary.finished}
    summary = replace(summary, runs=tuple(finished.get(each.name, each) for each in summary.runs))
    done = _publish(ouro.with_claim(summary) if recipe.paper else summary, out, options.embed_texts)
    return done._replace(parts=list(parts.values()))


def _publish_evaluation(source: ExistingModel, name_in_paper: str) -> Done:
    settings = source.settings
    folder = source.folder
    planned = Run("", "", "", settings, Point("", {}, {}))
    summary = summarise("evaluation", "", "", [planned], {"": folder})
    (found,) = summary.finished
    name = f"{settings.model_name} on {found.task}"
    found = replace(found, name=name, paper=ouro.published(name_in_paper, found.task or "", settings))
    description = "Each question exits once, for all of its choices." if found.unit == "question" else ""
    summary = replace(summary, name=name, description=description, runs=(found,))
    return _publish(summary, folder.path, source.options.embed_texts)


def _publish(summary: Summary, folder: Path, embed_texts: bool) -> Done:
    with locked(folder):
        return Done(publish(summary, folder, embed_texts=embed_texts), folder)
