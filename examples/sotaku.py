"""An adapter for Sotaku, a looped Transformer that solves Sudoku, by Cheng Lou (MIT licence).

Its weights are `model_recur_add.pt` at https://github.com/chenglou/sotaku, saved again as safetensors.
docs/results.md says how to get them and the puzzles, and what this command finds:

    haltwise evaluate examples/sotaku.py:load --task puzzles.csv --text-column puzzle --answer-column solution
"""

import os
from functools import cache

import torch
from safetensors.torch import load_file
from torch import nn

WIDTH = 128
ROW, COLUMN = torch.arange(81) // 9, torch.arange(81) % 9


class Sotaku(nn.Module):
    """A puzzle is 81 digits, with 0 for a blank. The state is (cells, hidden states, last logits)."""

    loops = 16
    class_names = "123456789"

    def __init__(self) -> None:
        super().__init__()
        self.input_proj, self.output_head = nn.Linear(10 + 9, WIDTH), nn.Linear(WIDTH, 9)
        self.row_embed, self.col_embed, self.box_embed = (nn.Embedding(9, WIDTH) for _ in range(3))
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 512, dropout=0.0, batch_first=True, norm_first=True)
        self.transformer = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)

    def start(self, puzzles: list[str] | torch.Tensor) -> tuple:
        if isinstance(puzzles, list):  # an export takes only the tensor [N, 81]
            puzzles = torch.tensor([[int(digit) for digit in puzzle] for puzzle in puzzles])
        weight = self.output_head.weight
        cells = torch.as_tensor(puzzles, device=weight.device)
        return cells, weight.new_zeros(len(cells), 81, WIDTH), None

    def step(self, state: tuple, loop: int) -> tuple:
        hidden = self.transformer(self.entering(*state, loop))
        return state[0], hidden, self.output_head(hidden)

    def entering(
        self, cells: torch.Tensor, hidden: torch.Tensor, logits: torch.Tensor, loop: int
    ) -> torch.Tensor:
        given = nn.functional.one_hot(cells, 10).to(hidden.dtype)  # [N, 81, 10]
        guess = torch.zeros_like(given[..., 1:]) if loop == 1 else logits.softmax(-1)
        row, column, box = self.row_embed.weight, self.col_embed.weight, self.box_embed.weight
        places = row[ROW] + column[COLUMN] + box[ROW // 3 * 3 + COLUMN // 3]
        return self.input_proj(torch.cat([given, guess], -1)) + places + hidden

    def observe(self, state: tuple, fields: tuple) -> dict:
        cells, hidden, logits = state
        return {"logits": logits, "hidden": hidden, "mask": cells == 0}  # only the blanks count

    def select(self, state: tuple, rows: torch.Tensor) -> tuple:
        return tuple(part[rows] for part in state)

    def merge(self, states: list[tuple]) -> tuple:
        return tuple(torch.cat(parts) for parts in zip(*states, strict=True))


def load() -> Sotaku:
    model = Sotaku()
    model.load_state_dict(load_file(os.environ.get("SOTAKU_WEIGHTS", "sotaku.safetensors")))
    return model.eval()


def plain_loop(puzzles: list[str], batch_size: int = 16) -> torch.Tensor:
    """The baseline: all 16 loops for every puzzle, in plain PyTorch, at its fastest batch size on a CPU."""
    model, answers = _loaded_once(), []
    for first in range(0, len(puzzles), batch_size):
        state = model.start(puzzles[first : first + batch_size])
        for loop in range(1, 16 + 1):
            state = model.step(state, loop)
        answers.append(state[2].argmax(-1) + 1)
    return torch.cat(answers)


_loaded_once = cache(load)
