"""The runner of an exported graph, which exits early by itself in ONNX Runtime."""

from collections.abc import Callable, Collection, Sequence
from functools import cached_property, partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from torch import Tensor

from haltwise.core.policy import Policy
from haltwise.inference.backend import Backend, ModelInfo
from haltwise.inference.engine import Batches, LivePolicy
from haltwise.inference.exits import Exits, Finished
from haltwise.inference.export.folder import GRAPH, POLICY, foreign_file, open_export, statement_of
from haltwise.inference.export.manifest import Manifest
from haltwise.inference.export.session import MASK, PAST_CAP, RECORDS, THRESHOLD, TRAIL, Session
from haltwise.inference.runner import Runner
from haltwise.inference.timing import Timing, check_timing, interleave, summarise_timing
from haltwise.utils.errors import InputError, error_context
from haltwise.utils.progress import progress
from haltwise.utils.storage import latest_files

CPU = torch.device("cpu")


def exported_runner(folder: Path) -> Runner:
    """It predicts, records and is timed like the model that it was made from, always under its own policy."""
    folder = latest_files(folder)
    manifest, policy = open_export(folder)
    backend = GraphBackend(folder / GRAPH, manifest, policy)
    with error_context(folder / GRAPH):
        metadata = backend.session.session.get_modelmeta().custom_metadata_map
    if metadata.get("certificate") != statement_of(policy):
        raise foreign_file(folder / POLICY)
    return Runner(backend, manifest.open_inputs(folder))


class GraphBackend(Backend):
    """An exported graph, which holds its policy."""

    def __init__(self, graph: Path | bytes, manifest: Manifest, policy: Policy) -> None:
        self.graph = graph
        self.manifest = manifest
        self.logits_cost = manifest.logits_cost
        self.info = ModelInfo(
            fingerprints=lambda: manifest.fingerprints,
            step=manifest.step,
            placement=(CPU, torch.float32),
            arithmetic="int8" if manifest.int8 else "float32",
            own_policy=policy,
        )

    @cached_property
    def session(self) -> Session:
        return Session(self.graph, shown=self._masks)

    @cached_property
    def module(self) -> "Replay":
        if not self.manifest.fields:
            raise InputError(
                "an export from before 0.5.0 shows only the depth at which it exits; export again"
            )
        constants = self._constants(deepest=True) | {RECORDS: True}
        return Replay(
            Session(self.graph, constants, [TRAIL + each for each in self.manifest.fields]), self.manifest
        )

    @property
    def loops(self) -> int:
        return self.manifest.loops

    def run(self, batches: Batches, policy: LivePolicy) -> Exits:
        return self._run(self.session, batches)

    def run_in_full(self, batches: Batches) -> Exits:
        return self._run(self._full, batches)

    def time(
        self,
        batches: Batches,
        policies: Sequence[LivePolicy],
        repeats: int,
        baseline: Callable[[], object] | None,
    ) -> list[Timing]:
        """Full depth is the same graph with a threshold that is never met, so it computes the signal too."""
        check_timing(len(batches), repeats)
        sessions = {
            "policy": self.session,
            "first": self._variant(deepest=False),
            "full": self._full,
        }
        sides: dict[str, Any] = {name: partial(self._run, each, batches) for name, each in sessions.items()}
        sides |= {"baseline": baseline} if baseline else {}
        own, first, *_ = [side() for side in sides.values()]  # also the warm-up
        with progress("timing", repeats * len(sides)) as advance:
            seconds = interleave(sides, repeats, CPU, advance)
        saved = 1 - median(seconds["first"]) / median(seconds["full"])
        looping = saved * self.loops / max(self.loops - first.depths.mean(), 1)
        timing = summarise_timing(
            seconds["full"],
            seconds["policy"],
            seconds.get("baseline"),
            looping=float(np.clip(looping, 0, 1)),
            loops=self.loops,
            full_work=self.loops,
            work=own.depths,
            depths=own.depths,
            tokens=batches.tokens,
            device=CPU,
        )
        return [timing] * len(policies)

    @cached_property
    def _full(self) -> Session:
        return self._variant(deepest=True)

    @property
    def _masks(self) -> list[str]:
        return [MASK] if "mask" in self.manifest.fields else []

    def _run(self, session: Session, batches: Batches) -> Exits:
        finished = Finished()
        for rows, inputs in batches:
            finished.add_arrays(rows, *session.run(self.manifest.feed(inputs)))
        return finished.exits()

    def _variant(self, *, deepest: bool) -> Session:
        return Session(self.graph, self._constants(deepest=deepest), self._masks)

    def _constants(self, *, deepest: bool) -> dict[str, Any]:
        """With which every row runs to full depth, or else stops as soon as it can. NaN stops none."""
        return {THRESHOLD: np.float32("nan" if deepest else -float(self.manifest.never)), PAST_CAP: deepest}


class Replay:
    """A graph as a `LoopedModel`, for recording. It runs all its depths at once, and then shows each."""

    def __init__(self, session: Session, manifest: Manifest) -> None:
        self.session = session
        self.manifest = manifest
        self.loops = manifest.loops

    def start(self, inputs: Any) -> tuple[list, int]:
        return self.session.run(self.manifest.feed(inputs))[2:], 0

    def step(self, state: tuple[list, int], loop: int) -> tuple[list, int]:
        return state[0], loop

    def observe(self, state: tuple[list, int], fields: Collection[str]) -> dict[str, Tensor]:
        trails, depth = state
        pairs = zip(self.manifest.fields, trails, strict=True)
        return {field: torch.from_numpy(trail[depth - 1]) for field, trail in pairs}
