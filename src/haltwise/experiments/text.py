"""The job that trains a model of Ouro's architecture on the user's text."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import torch

from haltwise.core.policy import Policy
from haltwise.experiments.summary import (
    GenerationResult,
    RunTiming,
    TextSample,
    write_result,
)
from haltwise.experiments.training import Setup, TrainingJob, estimated_cost
from haltwise.inference.generation.measure import as_timing
from haltwise.inference.inputs.tokens import TokenInputs
from haltwise.inference.language import LanguageModel
from haltwise.inference.runner import Runner
from haltwise.inference.scoring.scorer import language_backend
from haltwise.models.lm.checkpoint import build, load_tokenizer, locate, read_checkpoint, save_ouro
from haltwise.models.lm.ouro import Ouro, OuroConfig, TrainableOuro
from haltwise.models.lm.tokenizer import Tokenizer
from haltwise.models.registry import Transformer
from haltwise.tasks.text import Text, train_tokenizer, windows, write_tokens
from haltwise.training.batching import Batch, window_batch
from haltwise.training.loss_modules import LossModule
from haltwise.utils.distributed import Distributed
from haltwise.utils.errors import InputError
from haltwise.utils.result import convert
from haltwise.utils.storage import Json

MEASURED_TEXTS = 32  # test texts on which the cost of actual early exits is measured
TIMED_PROMPTS = 4


class TextJob(TrainingJob):
    """A model of Ouro's architecture on the user's text, from scratch or from a checkpoint."""

    @property
    def task(self) -> Text:
        assert isinstance(self.settings.task, Text)
        return self.settings.task

    @property
    def files(self) -> list[Path]:
        given = [self._tokenizer_folder / "tokenizer.json"] if self.task.tokenizer else []
        start = sorted(locate(self.settings.start).glob("*.safetensors")) if self.settings.start else []
        return [*super().files, *given, *start]

    @cached_property
    def runner(self) -> Runner[TokenInputs]:
        checkpoint = read_checkpoint(self.folder.model, **self.placement)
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
        settings, batches = self.settings, self.batches(distributed)
        ouro, tokenizer = self._starting_point(Tokenizer.load(self.folder.scratch))
        provenance = {"task": str(self.task), "seed": settings.seed}
        return (
            LossModule(
                TrainableOuro(ouro, gated=settings.objective.needs_gate), settings.objective, ouro.loops
            ),
            batches,
            partial(save_ouro, ouro, tokenizer, act=settings.objective.mixes_loops, provenance=provenance),
        )

    def batches(self, distributed: Distributed) -> Callable[[int], Batch]:
        """Each step's windows. The main process first tokenises the text, and saves the tokenizer."""
        settings, scratch = self.settings, self.folder.scratch
        if distributed.is_main and not (scratch / "tokens.bin").exists():
            tokenizer = self.tokenizer()
            tokenizer.save(scratch)
            write_tokens(
                scratch / "tokens.bin", self.task.training_texts(), tokenizer.encode, tokenizer.eos[:1]
            )
        distributed.barrier()
        at = windows(scratch / "tokens.bin", settings.model.block, settings.train.batch, settings.seed)
        return lambda step: window_batch(at(step), rank=distributed.rank, world_size=distributed.world_size)

    def measure(self) -> RunTiming:
        """Generation at batch 1. What its exits cost, and some samples, go in a file of their own."""
        model, block = LanguageModel(self.runner.inputs.checkpoint), self.settings.model.block
        texts, lead = self.task.split("test")[:MEASURED_TEXTS], block // 4
        options: Json = {"policy": Policy.load(self.folder.policy), "max_new_tokens": min(64, block // 2)}
        prompts = [ids[:lead] for ids in self.runner.inputs.texts(texts[:TIMED_PROMPTS])]
        # These measure what the certificate leaves out, so they need no warning of that.
        options["policy"] = replace(options["policy"], calibration=None)
        cost = model.measure_exits(texts, window=block, prompt_tokens=lead, **options)
        samples = tuple(
            TextSample(
                prompt=self.runner.inputs.tokenizer.decode(ids.tolist()),
                pieces=made.pieces,
                depths=tuple(made.depths.tolist()),
            )
            for ids, made in zip(prompts, model.generate(prompts, **options), strict=True)
        )
        timed = model.bench_generation(prompts, batch_size=1, **options)
        write_result(self.folder.generation, GenerationResult(cost=cost, samples=samples))
        return convert(as_timing(timed), RunTiming)

    def cost(self, flops_per_second: float) -> Json:
        return estimated_cost(self.settings, self.settings.model.block, flops_per_second)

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
