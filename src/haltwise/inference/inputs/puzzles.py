"""The inputs of a TRM or an HRM: puzzles, as arrays of tokens or as Sudoku strings."""

from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import NonNegativeInt, PositiveInt

from haltwise.core.labels import Labels, as_numbers, name_answer, whole_numbers
from haltwise.core.losses import NO_LABEL
from haltwise.core.policy import Policy
from haltwise.inference.backend import ModelInfo, TorchBackend
from haltwise.inference.fingerprint import ModuleFingerprints
from haltwise.inference.inputs.arrays import BATCH_ROWS, ArrayInputs
from haltwise.inference.runner import Runner
from haltwise.models.fingerprints import Fingerprints
from haltwise.models.hub import MAX_LOOPS, read_object
from haltwise.models.trm import SUDOKU, RecursiveModel, read_checkpoint
from haltwise.tasks.arrays import ArrayLayout
from haltwise.tasks.base import Dataset
from haltwise.tasks.options import TableOptions
from haltwise.tasks.tables.columns import Layout
from haltwise.tasks.tables.reader import Table
from haltwise.utils.config import Settings, check_apply, given
from haltwise.utils.errors import InputError, error_context
from haltwise.utils.storage import digest

LAYOUT = ArrayLayout(
    own_names={
        "text": ("puzzle", "quizzes", "question", "input", "text"),
        "answer": ("solution", "solutions", "answer", "label", "target"),
        "difficulty": ("rating", "difficulty"),
    }
)
_ARRAYS = ("inputs", "labels", "puzzle_identifiers", "puzzle_indices", "group_indices")


class Puzzles(Dataset):
    """Its inputs are [N, 1 + P]: each puzzle's identifier, and then its tokens."""

    def text(self, row: int) -> str:
        return name_answer(self.inputs[row, 1:].numpy(), self.labels.class_names)


class PuzzleSizes(Settings):
    """What a solver's inputs must fit."""

    positions: PositiveInt | None  # where the weights fix them
    vocabulary: PositiveInt
    identifiers: NonNegativeInt  # the puzzles that have an embedding

    @property
    def class_names(self) -> tuple[str, ...] | None:
        return SUDOKU if self.vocabulary == len(SUDOKU) else None


class PuzzleInputs(ArrayInputs):
    """Tables and .npz files, and the data folders that the authors' scripts make."""

    def __init__(
        self, module: RecursiveModel | None, sizes: PuzzleSizes, batch_rows: int = BATCH_ROWS
    ) -> None:
        super().__init__(module, None, batch_rows)
        self.sizes = sizes

    @property
    def class_names(self) -> tuple[str, ...] | None:
        return self.sizes.class_names

    def layout(self, options: TableOptions, policy: Policy | None) -> Layout:
        return LAYOUT

    def from_table(self, table: Table, options: TableOptions, policy: Policy | None) -> Dataset:
        return self._encoded(super().from_table(table, options, policy))

    def from_file(self, path: Path, options: TableOptions, *, analysed: bool) -> Dataset | None:
        identifiers = None
        data = super().from_file(path, options, analysed=analysed)
        if path.is_dir():
            check_apply(given(options), ["limit", "seed", "validation_fraction"], "to a folder of arrays")
            data, identifiers = _from_folder(path, self.sizes)
        with error_context(path):
            return None if data is None else self._encoded(data, identifiers)

    def from_program(self, data: Dataset, labels: Any, policy: Policy | None) -> Dataset:
        return self._encoded(super().from_program(data, labels, policy))

    def for_baseline(self, data: Dataset) -> Any:
        return data.inputs[:, 1:]

    def _encoded(self, data: Dataset, identifiers: NDArray | None = None) -> Dataset:
        model = self.sizes
        if len(data) and isinstance(data.inputs[0], str):
            tokens = _sudoku_tokens(data, model)
        else:
            tokens = _given_tokens(data, model)
        if tokens.shape[1] != (model.positions or tokens.shape[1]):
            raise InputError(
                f"each input has {tokens.shape[1]} tokens, but this model takes {model.positions}"
            )
        if identifiers is None and model.identifiers > 1:
            raise InputError(
                "this model has an embedding for each puzzle, as for ARC; give its own data folder, which "
                "has the puzzles' identifiers"
            )
        identifiers = (
            np.zeros(len(tokens), np.int64) if identifiers is None or not model.identifiers else identifiers
        )
        limits = {
            "token": (tokens, model.vocabulary),
            "puzzle identifier": (identifiers, max(model.identifiers, 1)),
        }
        for what, (values, limit) in limits.items():
            if len(outside := values[(values < 0) | (values >= limit)]):
                raise InputError(f"the {what} {outside[0]} is out of range, since this model has {limit}")
        labels = data.labels.numbers
        mask = data.mask
        if mask is not None and (mask := as_numbers("mask", mask)).size == tokens.size:
            mask = mask.reshape(tokens.shape)
        if labels is not None and labels.size == tokens.size:
            labels = labels.reshape(tokens.shape)
            if (ignored := labels == NO_LABEL).any():
                labels = labels * ~ignored
                mask = ~ignored if mask is None else ~ignored & mask.astype(bool)
        inputs = torch.from_numpy(np.concatenate([identifiers[:, None], tokens], 1, dtype=np.int32))
        return replace(
            Puzzles(**vars(data)), inputs=inputs, labels=replace(data.labels, numbers=labels), mask=mask
        )


def puzzle_runner(folder: Path, loops: int | None, *, device: torch.device, dtype: torch.dtype) -> Runner:
    if loops is not None and not 1 <= loops <= MAX_LOOPS:
        raise InputError(f"loops must be from 1 to {MAX_LOOPS}, not {loops}")
    solver = read_checkpoint(folder).to(device, dtype)
    solver.loops = loops or solver.loops
    of_weights = ModuleFingerprints(solver)
    config = solver.config.model_dump(exclude={"halt_max_steps"})

    def fingerprints() -> Fingerprints:
        found = of_weights()
        return found._replace(model=digest(found.model, config, solver.loops))

    sizes = PuzzleSizes(
        positions=solver.positions,
        vocabulary=solver.lm_head.out_features,
        identifiers=solver.identifiers if solver.puzzle_emb else 0,
    )
    return Runner(TorchBackend(solver, ModelInfo(fingerprints=fingerprints)), PuzzleInputs(solver, sizes))


def _given_tokens(data: Dataset, model: PuzzleSizes) -> NDArray[np.int64]:
    tokens = whole_numbers("inputs", data.inputs)
    if not len(data):
        return tokens.reshape(0, model.positions or 1)
    if tokens.ndim == 1 or (tokens.shape == (9, 9) and model.class_names == SUDOKU):
        raise InputError(f"inputs of shape {list(tokens.shape)} are one puzzle; give a list of puzzles")
    return tokens.reshape(len(data), -1)


def _sudoku_tokens(data: Dataset, model: PuzzleSizes) -> NDArray[np.int64]:
    if model.class_names != SUDOKU:
        raise InputError("this model's tokens are not Sudoku's, so give its inputs as arrays of tokens")
    if data.labels.numbers is not None and not data.labels.by_name:
        raise InputError(
            "the puzzles are strings, so give the solutions as strings too; numbers could be digits or tokens"
        )
    digits = [str(puzzle).replace(".", "0") for puzzle in data.inputs]
    cells = model.positions or max(round(median(map(len, digits)) ** 0.5), 2) ** 2  # the nearest square
    for puzzle in digits:
        if not (puzzle.isascii() and puzzle.isdigit() and len(puzzle) == cells):
            hint = "; saving puzzles as numbers loses their leading zeros" if len(puzzle) < cells else ""
            raise InputError(
                f"a puzzle must be {cells} digits, with 0 or . for a blank, but {puzzle!r:.100} has "
                f"{len(puzzle)} characters{hint}"
            )
    return (
        np.frombuffer("".join(digits).encode(), np.uint8).reshape(len(digits), -1).astype(np.int64)
        - ord("0")
        + 1
    )


def _from_folder(folder: Path, model: PuzzleSizes) -> tuple[Dataset, NDArray]:
    """A folder that the authors' scripts made, or its test split; and each row's puzzle identifier."""
    folder = folder / "test" if (folder / "test").is_dir() else folder
    sets = sorted(path.name.removesuffix("__inputs.npy") for path in folder.glob("*__inputs.npy"))
    if len(sets) != 1:
        raise InputError(f"{folder}: must hold one set of arrays, such as all__inputs.npy, not {len(sets)}")
    arrays = {}
    for name in _ARRAYS:
        file = folder / f"{sets[0]}__{name}.npy"
        try:
            arrays[name] = np.load(file, allow_pickle=False)
        except (OSError, EOFError, ValueError) as error:
            raise InputError(f"{file}: is missing, truncated, or not a plain array ({error})") from None
    inputs, labels, identifiers, puzzle_starts, group_starts = arrays.values()
    if (
        labels.shape != inputs.shape
        or puzzle_starts[-1] != len(inputs)
        or len(puzzle_starts) != len(identifiers) + 1
    ):
        raise InputError(f"{folder}: its arrays do not fit each other; make it again")
    # A puzzle has one or more rows, and a group is a puzzle with its augmented copies.
    puzzle = puzzle_starts.searchsorted(np.arange(len(inputs)), side="right") - 1
    about = read_object(folder / "dataset.json")
    sizes = {"vocab_size": model.vocabulary}
    sizes |= {"num_puzzle_identifiers": model.identifiers} if model.identifiers else {}
    for name, size in sizes.items():
        if about.get(name, size) != size:
            raise InputError(
                f"{folder / 'dataset.json'}: its {name} is {about[name]}, but the model has {size} such "
                "embeddings, so its numbers mean other things; give the folder that it was trained with"
            )
    ignored = about.get("ignore_label_id")
    data = Dataset(
        inputs=inputs,
        labels=Labels(np.where(labels == ignored, NO_LABEL, labels.astype(np.int64)), model.class_names),
        ids=np.arange(len(inputs)),
        groups=group_starts.searchsorted(puzzle, side="right") - 1,
        source={"task": folder.resolve().parent.name if folder.name == "test" else folder.resolve().name},
    )
    return data, identifiers[puzzle]
