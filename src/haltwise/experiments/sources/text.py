"""The source that trains a model of Ouro's architecture on the user's text."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from haltwise.core.labels import Labels
from haltwise.core.policy import Policy
from haltwise.experiments.privacy import save_samples
from haltwise.experiments.results import GenerationResult, TextSample, write_result
from haltwise.experiments.settings import RunSettings
from haltwise.experiments.sources.trained import (
    POSITION_SETTINGS,
    BatchAtStep,
    Probe,
    Setup,
    TrainedModel,
    local_or_hub,
)
from haltwise.inference.generation.measure import as_timing
from haltwise.inference.inputs.tokens import TokenInputs
from haltwise.inference.language import LanguageModel
from haltwise.inference.model import own_runner
from haltwise.inference.runner import Runner
from haltwise.inference.scoring.scorer import language_backend
from haltwise.inference.timing import Timing
from haltwise.models.lm.checkpoint import build, load_tokenizer, locate, read_checkpoint, save_ouro
from haltwise.models.lm.ouro import Ouro, OuroConfig, TrainableOuro
from haltwise.models.lm.positions import PositionOuro
from haltwise.models.lm.tokenizer import Tokenizer
from haltwise.models.registry import Transformer
from haltwise.tasks.base import Dataset
from haltwise.tasks.text import Text, as_examples, train_tokenizer, windows, write_tokens
from haltwise.training.batching import streamed_rows, window_batch
from haltwise.training.loss_modules import LoopedLossModule, LossModule
from haltwise.utils.distributed import Distributed
from haltwise.utils.errors import InputError
from haltwise.utils.storage import Json

MEASURED_TEXTS = 32  # test texts on which the cost of actual early exits is measured
TIMED_PROMPTS = 4
SHORTEST_BLOCK = 8


class TextTraining(TrainedModel):
    """A model of Ouro's architecture on the user's text, from scratch or from a checkpoint."""

    task_name = "text"
    special_settings: ClassVar[Sequence[str]] = ("start", *POSITION_SETTINGS)

    @classmethod
    def complete(cls, given: Json, folder: Path) -> RunSettings:
        """Ouro's architecture leaves fewer settings open, and a checkpoint fewer still."""
        settings = super().complete(given, folder)
        model = settings.model
        start = settings.start
        chosen = settings.task.model_fields_set
        sizes = set() if start else {"layers", "heads", "width", "inner", "rope_base", "tied"}
        decided = [f"model.{key}" for key in model.model_fields_set - {"loops", "block"} - sizes]
        if start or "tokenizer" in chosen:
            fixed = {"vocabulary", "tokenizer"} if start else {"vocabulary"}
            decided += [f"task.{key}" for key in chosen & fixed]
        if decided:
            by = (
                "the checkpoint that training starts from"
                if start
                else "Ouro's architecture or the tokenizer"
            )
            raise InputError(f"{min(decided)} is decided by {by}; leave it out")
        if start and "loops" not in model.model_fields_set:
            raise InputError("with start, set model.loops to the number of loops to train; Ouro's own is 4")
        if settings.objective.gate_kind == "mlp":
            raise InputError('Ouro\'s format has room for a linear gate only; set objective.gate = "linear"')
        if settings.objective.mixes_loops and settings.compares_positions:
            raise InputError(
                "on text, the objective act trains and runs with no position frozen; choose another"
            )
        if model.block < SHORTEST_BLOCK:
            raise InputError(f"model.block must be at least {SHORTEST_BLOCK} for text, not {model.block}")
        ouro = {"mlp": "swiglu", "positions": "rope", "bias": False, "norm_between": True}
        changes = {
            "model": Transformer.parse(model.model_dump() | ouro),
            "start": start and local_or_hub(start, folder),
        }
        return settings.model_copy(update=changes)

    @property
    def task(self) -> Text:
        assert isinstance(self.settings.task, Text)
        return self.settings.task

    @property
    def files(self) -> list[Path]:
        given = [self._tokenizer_folder / "tokenizer.json"] if self.task.tokenizer else []
        start = sorted(locate(self.settings.start).glob("*.safetensors")) if self.settings.start else []
        return [*super().files, *given, *start]

    def open_model(self, device: torch.device, dtype: torch.dtype) -> Runner[TokenInputs]:
        checkpoint = read_checkpoint(self.folder.model, device=device, dtype=dtype)
        return Runner(language_backend(checkpoint), TokenInputs(checkpoint, self.settings.model.block))

    def check(self) -> None:
        super().check()
        self.task.split("test")
        if self.task.tokenizer:
            Tokenizer.load(self._tokenizer_folder)
        if start := self.settings.start:
            network = build(locate(start) / "config.json")
            if not isinstance(network, Ouro):
                raise InputError(
                    f"start: {start} is a {type(network).__name__}; only Ouro's architecture trains"
                )
            if self.settings.model.block > network.context_length:
                raise InputError(
                    f"model.block is beyond the context of {start}, {network.context_length:,} tokens"
                )

    def setup(self, distributed: Distributed) -> Setup:
        batches = self.batches(distributed)
        ouro, tokenizer = self._starting_point(Tokenizer.load(self.folder.scratch))
        act = self.settings.objective.mixes_loops
        provenance = {"task": str(self.task), "seed": self.settings.seed}
        return Setup(
            self._loss(ouro), batches, partial(save_ouro, ouro, tokenizer, act=act, provenance=provenance)
        )

    def probe(self, batch: int, distributed: Distributed) -> Probe:
        ouro, _ = self._starting_point(self.tokenizer())
        return self.probe_on_random_tokens(self._loss(ouro), len(ouro.embeddings), batch)

    def position_rows(self) -> tuple[Runner, list[Dataset]]:
        """A row is a window of a text."""
        inputs = self.runner.inputs
        splits = []
        for split in self.split_names:
            spans = [inputs.spans([ids]) for ids in inputs.texts(self.task.split(split))]
            examples = as_examples(
                [np.append(each.prompt, each.targets[-1]) for text in spans for each in text]
            )
            groups = np.arange(len(spans)).repeat([*map(len, spans)])
            splits.append(
                Dataset(inputs=examples, labels=Labels(examples.targets.astype(np.int64)), groups=groups)
            )
        return own_runner(PositionOuro(inputs.network)), splits

    def probe_on_random_tokens(self, module: LossModule, vocabulary: int, batch: int) -> Probe:
        block = self.settings.model.block
        tokens = torch.randint(vocabulary, (batch, block + 1)).numpy()
        return Probe(module, self._batched(lambda step: tokens, Distributed(torch.device("cpu"))), block)

    def batches(self, distributed: Distributed) -> BatchAtStep:
        """Each step's windows. The main process first tokenises the text, and saves the tokenizer."""
        settings = self.settings
        scratch = self.folder.scratch
        if distributed.is_main and not (scratch / "tokens.bin").exists():
            tokenizer = self.tokenizer()
            tokenizer.save(scratch)
            write_tokens(
                scratch / "tokens.bin", self.task.training_texts(), tokenizer.encode, tokenizer.eos[:1]
            )
        distributed.barrier()
        at = windows(scratch / "tokens.bin", settings.model.block, settings.train.batch, settings.seed)
        return self._batched(at, distributed)

    def _batched(self, at: Callable[[int], Any], distributed: Distributed) -> BatchAtStep:
        if self.settings.objective.per_position:
            return streamed_rows(lambda step: as_examples(at(step)), self.settings.seed, distributed)
        return lambda step: window_batch(at(step), rank=distributed.rank, world_size=distributed.world_size)

    def time(self, policy: Policy, kept: Timing | None) -> Timing | None:
        """Generation at batch 1. What its exits cost goes in a file of its own, as do some samples."""
        if kept:
            return kept
        inputs = self.runner.inputs
        block = self.settings.model.block
        model = LanguageModel(inputs.checkpoint)
        texts = self.task.split("test")[:MEASURED_TEXTS]
        prompts = [ids[: block // 4] for ids in inputs.texts(texts[:TIMED_PROMPTS])]
        # These measure what the certificate leaves out, so they need no warning of that.
        options: Json = {"policy": replace(policy, certificate=None), "max_new_tokens": min(64, block // 2)}
        cost = model.measure_exits(texts, window=block, prompt_tokens=block // 4, **options)
        samples = [
            TextSample(
                prompt=inputs.tokenizer.decode(ids.tolist()),
                pieces=made.pieces,
                depths=tuple(made.depths.tolist()),
            )
            for ids, made in zip(prompts, model.generate(prompts, **options), strict=True)
        ]
        timed = model.bench_generation(prompts, batch_size=1, **options)
        save_samples(self.folder, samples)
        write_result(self.folder.generation, GenerationResult(cost=cost))
        return replace(as_timing(timed), policy=str(policy), certified=False)

    def overlap(self) -> float:
        return 0.0  # no copy of a held-out text is trained on

    @property
    def _tokenizer_folder(self) -> Path:
        given = Path(self.task.tokenizer or "")
        if given.is_file() and given.name != "tokenizer.json":
            raise InputError(f"{given}: a tokenizer's file must be named tokenizer.json")
        return given.parent if given.name == "tokenizer.json" else given

    def tokenizer(self) -> Tokenizer:
        if self.settings.start:
            return load_tokenizer(locate(self.settings.start))
        if self.task.tokenizer:
            return Tokenizer.load(self._tokenizer_folder)
        return Tokenizer(train_tokenizer(self.task.training_texts(), self.task.vocabulary), bos=0, eos=(0,))

    def _loss(self, ouro: Ouro) -> LossModule:
        objective = self.settings.objective
        if objective.per_position:
            ouro.requires_grad_(True).model.early_exit_gate.requires_grad_(objective.needs_gate)
            return LoopedLossModule(PositionOuro(ouro), objective)
        return LossModule(TrainableOuro(ouro, gated=objective.needs_gate), objective, ouro.loops)

    def _starting_point(self, tokenizer: Tokenizer) -> tuple[Ouro, Tokenizer]:
        model = self.settings.model
        assert isinstance(model, Transformer)
        if self.settings.start:
            cpu = torch.device("cpu")
            start = read_checkpoint(
                locate(self.settings.start), loops=model.loops, device=cpu, dtype=torch.float32
            )
            assert isinstance(start.network, Ouro)
            return start.network, start.tokenizer
        config = OuroConfig(
            vocab_size=max(tokenizer.vocabulary.values()) + 1,
            hidden_size=model.width,
            intermediate_size=model.mlp_dim,
            num_hidden_layers=model.layers,
            num_attention_heads=model.heads,
            max_position_embeddings=model.block,
            rope_theta=model.rope_base,
            tie_word_embeddings=model.tied,
            total_ut_steps=model.loops,
        )
        return Ouro(config).initialise(), tokenizer
