"""A model of Ouro's architecture on the user's text, from scratch or from a checkpoint."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray

from haltwise.core.policy import Policy
from haltwise.core.trajectories import Trajectories
from haltwise.experiments.folder import RunFolder
from haltwise.experiments.plan import RunSettings
from haltwise.inference import language
from haltwise.inference.engine import pick
from haltwise.inference.generation.measure import as_timing
from haltwise.models.lm.checkpoint import build, locate, read_checkpoint, save_ouro
from haltwise.models.lm.ouro import Ouro, OuroConfig, TrainableOuro
from haltwise.models.lm.tokenizer import Tokenizer
from haltwise.tasks.text import Text, text_files, train_tokenizer, windows, write_tokens
from haltwise.training.batching import Batch, window_batch
from haltwise.training.objectives import Trainable
from haltwise.utils.distributed import Distributed
from haltwise.utils.errors import InputError
from haltwise.utils.storage import write_json

MEASURED_TEXTS = 32  # test texts on which the cost of real exits is measured
TIMED_PROMPTS = 4


@dataclass(frozen=True)
class TextJob:
    settings: RunSettings
    task: Text

    @property
    def tokens_per_example(self) -> float:
        return self.settings.model.block

    @property
    def files(self) -> list[Path]:
        given = [self._tokenizer_folder / "tokenizer.json"] if self.task.tokenizer else []
        start = sorted(locate(self.settings.start).glob("*.safetensors")) if self.settings.start else []
        return [*text_files(self.task.path), *given, *start]

    def check(self) -> None:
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

    def prepare(
        self, folder: RunFolder, distributed: Distributed
    ) -> tuple[Trainable, Callable[[int], Batch], Callable[[Path], None]]:
        settings, tokens = self.settings, folder.scratch / "tokens.bin"
        if distributed.is_main and not tokens.exists():
            tokenizer = self._tokenizer()
            tokenizer.save(folder.scratch)
            write_tokens(tokens, self.task.training_texts(), tokenizer.encode, tokenizer.eos[:1])
        distributed.barrier()
        ouro, tokenizer = self._starting_point(Tokenizer.load(folder.scratch))
        at = windows(tokens, settings.model.block, settings.train.batch, settings.seed)
        return (
            TrainableOuro(ouro, gated=settings.objective.kind != "fixed"),
            lambda step: window_batch(at(step), rank=distributed.rank, processes=distributed.world_size),
            lambda place: save_ouro(
                ouro, tokenizer, place, provenance={"task": str(self.task), "seed": settings.seed}
            ),
        )

    def recorder(
        self, folder: RunFolder, device: torch.device, dtype: torch.dtype
    ) -> Callable[[str, NDArray, int], Trajectories]:
        model = language.load(folder.model, device=device, dtype=dtype)

        def record(split: str, rows: NDArray, hidden_bytes: int) -> Trajectories:
            return model.record_text(
                pick(self.task.split(split), rows),
                window=self.settings.model.block,
                hidden_bytes=hidden_bytes,
                task=str(self.task),
                split=split,
                seed=self.task.seed,
            )

        return record

    def time(self, folder: RunFolder, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
        """Generation at batch 1. What its exits cost, and a sample, go in a file of their own."""
        model, policy = language.load(folder.model, device=device, dtype=dtype), Policy.load(folder.policy)
        block, texts = self.settings.model.block, self.task.split("test")[:MEASURED_TEXTS]
        lead = block // 4
        options: dict[str, Any] = {"policy": policy, "max_new_tokens": min(64, block // 2)}
        prompts = [ids[:lead] for ids in model._reader.texts(texts[:TIMED_PROMPTS])]
        cost = model.measure_exits(texts, window=block, prompt_tokens=lead, **options)
        samples = [
            {
                "prompt": model._tokenizer.decode(ids.tolist()),
                "pieces": made.pieces,
                "depths": made.depths.tolist(),
            }
            for ids, made in zip(prompts, model.generate(prompts, **options), strict=True)
        ]
        timed = model.bench_generation(prompts, batch_size=1, **options)
        write_json(folder.generation, "summary", {"cost": asdict(cost), "samples": samples})
        return asdict(as_timing(timed))

    def overlap(self) -> float:
        """No copy of a held-out text is trained on."""
        return 0.0

    @property
    def _tokenizer_folder(self) -> Path:
        given = Path(self.task.tokenizer or "")
        if given.is_file() and given.name != "tokenizer.json":
            raise InputError(f"{given}: a tokenizer's file must be named tokenizer.json")
        return given.parent if given.name == "tokenizer.json" else given

    def _tokenizer(self) -> Tokenizer:
        if self.settings.start:
            return Tokenizer.load(locate(self.settings.start))
        if self.task.tokenizer:
            return Tokenizer.load(self._tokenizer_folder)
        return Tokenizer(train_tokenizer(self.task.training_texts(), self.task.vocabulary), bos=0, eos=(0,))

    def _starting_point(self, tokenizer: Tokenizer) -> tuple[Ouro, Tokenizer]:
        model = self.settings.model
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
            intermediate_size=model.inner_width,
            num_hidden_layers=model.layers,
            num_attention_heads=model.heads,
            max_position_embeddings=model.block,
            rope_theta=model.rope_base,
            tie_word_embeddings=model.tied,
            total_ut_steps=model.loops,
        )
        return Ouro(config).initialise(), tokenizer
