"""`haltwise.load`, and the list of loaders through which it opens a model of any kind."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, get_args

import torch

from haltwise.core.policy import Policy, checked
from haltwise.inference.export.folder import MANIFEST
from haltwise.inference.export.runner import exported_runner
from haltwise.inference.inputs.encoders import encoder_runner
from haltwise.inference.inputs.puzzles import puzzle_runner
from haltwise.inference.inputs.sequences import sequence_runner
from haltwise.inference.language import LanguageModel
from haltwise.inference.model import Model, runner_of
from haltwise.inference.options import LoadOptions, ModelOptions
from haltwise.inference.own_model import OWN_WEIGHTS, own_model
from haltwise.inference.runner import Runner
from haltwise.models import checkpoint, hub, trm
from haltwise.models.encoder.checkpoint import EncoderCheckpoint, is_encoder, locate_encoder, read_encoder
from haltwise.models.lm.checkpoint import FAMILIES, locate, read_checkpoint
from haltwise.models.options import CandidateOptions
from haltwise.utils.config import check_apply, flag, given
from haltwise.utils.devices import DtypeName, choose_device, choose_dtype
from haltwise.utils.errors import InputError, error_context, log
from haltwise.utils.imports import is_reference
from haltwise.utils.storage import Json, PathLike


@dataclass(frozen=True)
class Request:
    """A model that the user has asked for, before anything is known of its kind."""

    source: PathLike
    options: LoadOptions = field(default_factory=LoadOptions)
    device: str | torch.device = "auto"
    dtype: str | torch.dtype = "auto"
    compile: bool = False
    certified_dtype: str | None = None  # of the policy that it will run

    @property
    def folder(self) -> Path:
        """Where its files are, if they are local. A run's folder stands for its model."""
        return hub.model_folder(self.source)

    @property
    def placement(self) -> Json:
        device = choose_device(self.device)
        dtype = self.dtype
        # A CPU keeps to float32, since it can be many times slower in 16 bits.
        if dtype == "auto" and device.type == "cuda" and self.certified_dtype in get_args(DtypeName):
            dtype = str(self.certified_dtype)
        return {"device": device, "dtype": choose_dtype(dtype, device)}

    @property
    def checkpoint(self) -> PathLike:
        """Its folder or its hub name, for a checkpoint in Hugging Face's format."""
        path = Path(self.source).expanduser()
        if self.folder != path:
            if not self.folder.exists():
                raise InputError(f"{self.source}: this run has not finished training; run its command again")
            return self.folder
        run = min(path.glob("*/run.json"), default=None)
        if run and not (path / "config.json").exists():
            raise InputError(f"{self.source} holds a study; give one of its runs, such as {run.parent}")
        if path.suffix == ".py":
            raise InputError(f"{path}: name the function that returns your model too, as in {path}:load")
        return self.source

    @cached_property
    def model_type(self) -> str:
        """As its config.json gives it. Of a hub name, only that file is fetched."""
        config = hub.locate_config(self.checkpoint, self.options.revision)
        return str(hub.read_object(config).get("model_type"))

    def has(self, name: str) -> bool:
        return (self.folder / name).is_file()


@dataclass(frozen=True)
class Loader:
    """One kind of model."""

    kind: str  # as a message names it
    matches: Callable[[Request], bool]
    options: Sequence[str]  # those of LoadOptions that apply to it, and "compile"
    load: Callable[[Request], Model]


def _load_own(request: Request) -> Model:
    return own_model(str(request.source), request.options.loops, request.device, request.dtype)


def _refuse_own_run(request: Request) -> Model:
    raise InputError(
        f"{request.source}: is a run of your own model, whose code a stored file never brings in. Make the "
        f"model, and fill it with safetensors.torch.load_model(module, {str(request.folder / OWN_WEIGHTS)!r})"
        ". If the objective was act, then wrap it in haltwise.losses.ACT"
    )


def _load_export(request: Request) -> Model:
    dtype = str(request.dtype).removeprefix("torch.")
    if str(request.device) not in ("auto", "cpu") or dtype not in ("auto", "float32"):
        raise InputError(f"{request.source}: an exported model runs on the CPU, as it was exported")
    return Model(exported_runner(request.folder))


def _load_puzzle_solver(request: Request) -> Model:
    return Model(puzzle_runner(request.folder, request.options.loops, **request.placement))


def _load_sequence_model(request: Request) -> Model:
    return Model(sequence_runner(request.folder, compile=request.compile, **request.placement))


def _load_encoder(request: Request) -> Model:
    encoder = encoder_checkpoint(request)
    with error_context(request.source):
        return Model(encoder_runner(encoder, **request.placement))


def _load_language_model(request: Request) -> Model:
    options = request.options
    folder = locate(request.checkpoint, options.revision)
    settings: Json = {"exits": options.exits or None, "seed": options.state_seed, "loops": options.loops}
    return LanguageModel(read_checkpoint(folder, **settings, **request.placement))


ENCODER = Loader(
    "an encoder",
    lambda it: is_encoder(it.model_type),
    ["revision", "loops", *CandidateOptions.model_fields],
    _load_encoder,
)
LANGUAGE_MODEL = Loader(
    "a language model",
    lambda it: it.model_type in FAMILIES,
    [*ModelOptions.model_fields],
    _load_language_model,
)
EXPORT = Loader("an exported model", lambda it: it.has(MANIFEST), [], _load_export)
# The first that matches opens a source. Those that may ask the hub come last.
LOADERS = [
    Loader("your own model", lambda it: is_reference(it.source), ["loops"], _load_own),
    Loader("your own model", lambda it: it.has(OWN_WEIGHTS), [], _refuse_own_run),
    EXPORT,
    Loader("a TRM or an HRM", lambda it: it.has(trm.CONFIG), ["loops"], _load_puzzle_solver),
    Loader(
        "a sequence task's model", lambda it: it.has(checkpoint.CONFIG), ["compile"], _load_sequence_model
    ),
    LANGUAGE_MODEL,
    ENCODER,
]


def find_loader(request: Request) -> Loader:
    for loader in LOADERS:
        if loader.matches(request):
            return loader
    raise InputError(
        f"{request.source}: the model_type {request.model_type!r} is not implemented, only "
        f"{', '.join(FAMILIES)}, and the encoders that transformers has"
    )


def load(
    source: PathLike,
    *,
    revision: str | None = None,
    exits: Sequence[int] | None = None,
    seed: int | None = None,
    loops: int | None = None,
    device: str | torch.device = "auto",
    dtype: str | torch.dtype = "auto",
    compile: bool = False,
    like: Policy | None = None,
    **options: Any,
) -> Any:
    """Open a hub name, a checkpoint folder, a run's folder or an exported one. No code in it is ever run.

    `source` may also be `FILE.py:NAME` or `module:NAME`, a function of yours that returns a `LoopedModel`.
    The result is a `Model`. A language model can also `score` and `generate`, hence the open type.

    `exits` are the layers after which a model without loops may stop. `seed` draws Huginn's first
    state, which is otherwise zero. `loops` changes a looped model's T. `compile` speeds up long jobs of a
    model trained on a sequence task. `like` is a policy from `evaluate`, whose own model's options are used
    where you give none. The other `options` are a reranker's `top_k`, and an NLI model's `candidate_labels`
    and `hypothesis_template`.
    """
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"give a name or a folder, not a {type(source).__name__}; for a module of your own, use "
            "haltwise.Model(module)"
        )
    chosen: Json = {"revision": revision, "exits": exits, "state_seed": seed, "loops": loops} | options
    parsed = LoadOptions.parse({key: value for key, value in chosen.items() if value is not None})
    return load_with(source, parsed, like=like, device=device, dtype=dtype, compile=compile)


def load_with(source: PathLike, options: ModelOptions, *, like: Policy | None = None, **more: Any) -> Model:
    """`load`, with the options of a command or a recipe."""
    inherited = {key: value for key, value in loaded_as(like, source).items() if key not in given(options)}
    dtype = like.certificate.scope.dtype if like and like.certificate else None
    request = Request(source, LoadOptions.parse(inherited | given(options)), certified_dtype=dtype, **more)
    try:
        loader = find_loader(request)
        with error_context(source):
            asked = [*given(request.options), *["compile"] * request.compile]
            check_apply(asked, loader.options, f"to {loader.kind}")
        return loader.load(request)
    except InputError as error:
        if not inherited:
            raise
        raise InputError(f"{error} (the policy's own model had {_as_flags(inherited)})") from None


def load_for_policy(
    source: str, options: LoadOptions, policy: Policy | None, *, force: bool, **more: Any
) -> Runner:
    """A command's model, loaded as its policy's own was. Another model is refused before any data is read."""
    runner = runner_of(load_with(source, options, like=policy, **more))
    if policy is None or force or runner.backend.info.own_policy:
        return runner
    if policy.certificate and not (policy.calibrated_for.model or policy.calibrated_for.weights):
        log.warning("this policy names no model, so nothing shows that it was calibrated for %s", source)
    with error_context(source):
        checked(policy, runner.scope())
    return runner


def encoder_checkpoint(request: Request) -> EncoderCheckpoint:
    folder = locate_encoder(request.checkpoint, request.options.revision)
    return read_encoder(folder, loops=request.options.loops, options=request.options)


def locate_language_model(source: PathLike, revision: str | None) -> Path:
    """The folder of a language model's checkpoint, downloaded if need be."""
    return locate(Request(source).checkpoint, revision)


def loaded_as(policy: Policy | None, source: Any) -> Json:
    """The options that `evaluate` noted in a policy. A revision means nothing under another name."""
    stored = (policy.certificate.loaded_as if policy and policy.certificate else None) or {}
    if isinstance(source, str | Path) and EXPORT.matches(Request(source)):
        return {}
    with error_context("the policy's loaded_as"):
        options = given(LoadOptions.parse({key: value for key, value in stored.items() if key != "source"}))
    return {
        key: value for key, value in options.items() if key != "revision" or stored.get("source") == source
    }


def _as_flags(options: Json) -> str:
    return " ".join(
        f"{flag(key)} {' '.join(map(str, value)) if isinstance(value, list | tuple) else value}"
        for key, value in options.items()
    )
