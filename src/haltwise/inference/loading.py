"""`haltwise.load`, which opens a model of any known kind."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from haltwise.core.policy import Policy
from haltwise.core.protocols import modules_of
from haltwise.inference.encoder import EncoderRunner
from haltwise.inference.export.runner import ExportedRunner, is_exported
from haltwise.inference.language import LanguageModel
from haltwise.inference.model import Model, runner_of
from haltwise.inference.options import LoadOptions
from haltwise.inference.puzzles import PuzzleRunner
from haltwise.inference.runner import Runner
from haltwise.inference.sequence import SequenceRunner
from haltwise.models import checkpoint, hub, trm
from haltwise.models.encoder.checkpoint import locate_encoder, read_encoder
from haltwise.models.encoder.config import is_encoder
from haltwise.models.lm.checkpoint import FAMILIES, locate, read_checkpoint
from haltwise.utils.config import allow_only, flag, given
from haltwise.utils.devices import choose_device, choose_dtype
from haltwise.utils.errors import InputError, error_context, log
from haltwise.utils.imports import import_object, is_reference
from haltwise.utils.storage import Json, PathLike

Device = str | torch.device
Dtype = str | torch.dtype

OWN_WEIGHTS = "weights.safetensors"  # all that a study keeps of the user's own model


def load(
    source: PathLike,
    *,
    revision: str | None = None,
    exits: Sequence[int] | None = None,
    seed: int | None = None,
    loops: int | None = None,
    device: Device = "auto",
    dtype: Dtype = "auto",
    compile: bool = False,
    like: Policy | None = None,
) -> Any:
    """Open a hub name, a checkpoint folder, a run's folder or an exported one. No code in it is ever run.

    `source` may also be `FILE.py:NAME` or `module:NAME`, a function of yours that returns a `LoopedModel`.
    The result is a `Model`. A language model can also `score` and `generate`, hence the open type.

    `exits` are the layers after which a model without loops may stop. `seed` draws Huginn's first
    state, which is otherwise zero. `loops` changes a looped model's T. `compile` speeds up long jobs of a
    model trained on a sequence task. `like` is a policy from `evaluate`, whose own model's options are used
    where you give none.
    """
    chosen: Json = {"revision": revision, "exits": exits, "state_seed": seed, "loops": loops}
    chosen = {key: value for key, value in chosen.items() if value is not None}
    inherited = {key: value for key, value in _loaded_as(like, source).items() if key not in chosen}
    try:
        return _load(source, inherited | chosen, device, dtype, compile)
    except InputError as error:
        if not inherited:
            raise
        raise InputError(f"{error} (the policy's own model had {_as_flags(inherited)})") from None


def load_with(source: PathLike, options: LoadOptions, **more: Any) -> Model:
    """`load`, with the options of a command or a recipe."""
    exits = options.exits or None
    return load(
        source, revision=options.revision, exits=exits, seed=options.state_seed, loops=options.loops, **more
    )


def load_for_policy(
    source: str, options: LoadOptions, policy: Policy | None, *, force: bool, **more: Any
) -> Runner:
    """A command's model, loaded as its policy's own was. Another model is refused before any data is read."""
    runner = runner_of(load_with(source, options, like=policy, **more))
    if policy is None or force:
        return runner
    if policy.calibration and policy.calibrated_for.model is None:
        log.warning("this policy names no model, so nothing shows that it was calibrated for %s", source)
    if policy.calibrated_for.model not in (None, runner.fingerprint or policy.calibrated_for.model):
        own = "the one that was recorded, with the same --revision, --exits, --loops and --state-seed"
        if stored := (policy.calibration or {}).get("loaded_as"):
            own = f"{stored.get('source')} {_as_flags(_loaded_as(policy, stored.get('source')))}".strip()
        raise InputError(
            f"this policy was calibrated for the model {policy.calibrated_for.model!r}, which {source} is "
            f"not as it is loaded here; its own is {own}. Use that, calibrate again, or lose the guarantee "
            "with --force"
        )
    return runner


def new_module(reference: str, loops: int | None, seed: int) -> Any:
    """The user's own model for a study to train, with the first weights that this seed gives."""
    if not is_reference(reference):
        raise InputError(f"name your model's function as FILE.py:NAME or module:NAME, not {reference!r}")
    with torch.random.fork_rng(devices=[]):
        import_object(reference, "model")  # a file may set a seed of its own as it is imported
        torch.default_generator.manual_seed(seed)
        module = _own_model(reference, None, "auto", "auto").module
    if not isinstance(module, torch.nn.Module):
        raise InputError(f"{reference}: a study saves the weights that it trains, so it needs an nn.Module")
    return _with_loops(module, reference, None if loops == module.loops else loops)


def is_language_model(source: PathLike, revision: str | None = None) -> bool:
    """Whether a source can only be a language model, which is known without fetching its weights."""
    return _is_pretrained(source) and not is_exported(source) and not _is_encoder(source, revision)


def is_encoder_source(source: PathLike) -> bool:
    return _is_pretrained(source) and _is_encoder(source, None)


def is_decoder_source(source: PathLike, revision: str | None) -> bool:
    """Whether a source's config names one of the families of language models."""
    return _is_pretrained(source) and _config(source, revision).get("model_type") in [*FAMILIES]


def locate_language_model(source: PathLike, revision: str | None) -> Path:
    """The folder of a language model's checkpoint, downloaded if need be."""
    path, folder = Path(source).expanduser(), hub.model_folder(source)
    if folder != path and not folder.exists():
        raise InputError(f"{source}: this run has not finished training; run its command again")
    if (
        folder == path
        and not (path / "config.json").exists()
        and (run := min(path.glob("*/run.json"), default=None))
    ):
        raise InputError(f"{source} holds a study; give one of its runs, such as {run.parent}")
    if path.suffix == ".py":
        raise InputError(f"{source}: name the function that returns your model too, as in {source}:load")
    return locate(source if folder == path else folder, revision)


def _load(source: PathLike, options: Json, device: Device, dtype: Dtype, compile: bool) -> Model:
    if compile and (is_reference(source) or _is_pretrained(source) or _is_puzzle_solver(source)):
        raise InputError(f"{source}: compile applies only to models trained on a sequence task")
    if is_reference(source):
        with error_context(source):
            loading = LoadOptions.parse(options)
            allow_only(loading, ["loops"], "to your own model")
        return _own_model(str(source), loading.loops, device, dtype)
    if (weights := hub.model_folder(source) / OWN_WEIGHTS).is_file() and weights.parent != Path(
        source
    ).expanduser():
        raise InputError(
            f"{source}: is a run of your own model, whose code a stored file never brings in. Make the "
            f"model, and fill it with safetensors.torch.load_model(module, {str(weights)!r}). If the "
            "objective was act, then wrap it in haltwise.losses.ACT"
        )
    if is_exported(source):
        if (
            options
            or str(device) not in ("auto", "cpu")
            or str(dtype).removeprefix("torch.") not in ("auto", "float32")
        ):
            raise InputError(
                f"{source}: an exported model runs on the CPU as it was exported, and takes no options"
            )
        return Model(ExportedRunner(Path(source).expanduser()))
    device = choose_device(device)
    dtype = choose_dtype(dtype, device)
    if _is_puzzle_solver(source):
        with error_context(source):
            allow_only(loading := LoadOptions.parse(options), ["loops"], "to a TRM or an HRM")
        solver = trm.read_checkpoint(Path(source).expanduser()).to(device, dtype)
        if loading.loops is not None and not 1 <= loading.loops <= hub.MAX_LOOPS:
            raise InputError(f"loops must be from 1 to {hub.MAX_LOOPS}, not {loading.loops}")
        solver.loops = loading.loops or solver.loops
        return Model(PuzzleRunner(solver))
    if _is_pretrained(source) and _is_encoder(source, options.get("revision")):
        with error_context(source):
            allow_only(loading := LoadOptions.parse(options), ["revision", "loops"], "to an encoder")
            encoder = read_encoder(locate_encoder(source, loading.revision), loops=loading.loops)
            return Model(EncoderRunner(encoder, device=device, dtype=dtype))
    if _is_pretrained(source):
        folder = locate_language_model(source, options.get("revision"))
        exits, seed, loops = (options.get(key) for key in ("exits", "state_seed", "loops"))
        return LanguageModel(
            read_checkpoint(folder, exits=exits, seed=seed, loops=loops, device=device, dtype=dtype)
        )
    if options:
        raise InputError(f"{source}: revision, exits, seed and loops do not apply to a sequence task's model")
    return Model(SequenceRunner(hub.model_folder(source), device=device, dtype=dtype, compile=compile))


def _is_pretrained(source: PathLike) -> bool:
    """Whether a source can only be a checkpoint in Hugging Face's format."""
    is_ours = (hub.model_folder(source) / checkpoint.CONFIG).is_file()
    return not (is_reference(source) or is_ours or _is_puzzle_solver(source))


def _is_puzzle_solver(source: PathLike) -> bool:
    return (Path(source).expanduser() / trm.CONFIG).is_file()


def _is_encoder(source: PathLike, revision: str | None) -> bool:
    return is_encoder(_config(source, revision))


def _config(source: PathLike, revision: str | None) -> Json:
    folder = hub.model_folder(source)
    try:
        return hub.read_object(hub.locate_config(folder if folder.is_dir() else source, revision))
    except InputError:
        return {}  # locating the checkpoint then says what is wrong


def _own_model(reference: str, loops: int | None, device: Device, dtype: Dtype) -> Model:
    """It stays on the device and in the dtype that its function chose, unless others are asked for."""
    factory = import_object(reference, "model")
    if not callable(factory) or (hasattr(factory, "step") and not isinstance(factory, type)):
        raise InputError(f"{reference} must be a function of no arguments that returns a LoopedModel")
    made = factory()
    with error_context(reference):
        model = (
            made if isinstance(made, Model) else Model(made, class_names=getattr(made, "class_names", None))
        )
    for module in modules_of(model.module):
        module.eval()
        if device != "auto":
            module.to(choose_device(device))
        if dtype != "auto":
            module.to(choose_dtype(dtype, runner_of(model).device))
    _with_loops(model.module, reference, loops)
    return model


def _with_loops(module: Any, reference: str, loops: int | None) -> Any:
    if loops is not None:
        if loops < 1:
            raise InputError(f"loops must be a whole number of at least 1, not {loops!r}")
        try:
            module.loops = loops
        except AttributeError:
            raise InputError(f"{reference}: its loops cannot be set; make loops a plain attribute") from None
    return module


def _loaded_as(policy: Policy | None, source: object) -> Json:
    """The options that `evaluate` noted in a policy. A revision means nothing under another name."""
    stored = ((policy and policy.calibration) or {}).get("loaded_as") or {}
    if isinstance(source, str | Path) and is_exported(source):
        return {}
    with error_context("the policy's loaded_as"):
        if not isinstance(stored, dict):
            raise InputError("must be a table")
        options = given(LoadOptions.parse({key: value for key, value in stored.items() if key != "source"}))
    return {
        key: value for key, value in options.items() if key != "revision" or stored.get("source") == source
    }


def _as_flags(options: Json) -> str:
    return " ".join(
        f"{flag(key)} {' '.join(map(str, value)) if key == 'exits' else value}"
        for key, value in options.items()
    )
