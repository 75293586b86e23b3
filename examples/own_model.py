"""Adapt a looped model that is not a Transformer, then train, record, diagnose, calibrate and exit early.

The model is a recurrent convolution. It is shown a line of cells with walls and a spring, and says
whether water reaches the first cell. Each loop looks one cell further, so near cases need few loops.

    python examples/own_model.py
"""

import torch
from torch import nn

import haltwise as hw

CELLS, WIDTH = 8, 16
EMPTY, WALL, SPRING = range(3)


class Flood(nn.Module):
    """The adapter is `loops` and the four methods. The state is (the embedded line, the hidden cells)."""

    loops = CELLS

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(3, WIDTH)
        self.block = nn.Conv1d(2 * WIDTH, WIDTH, kernel_size=3, padding=1)
        self.head = nn.Linear(WIDTH, 2)

    def start(self, inputs: torch.Tensor) -> tuple:
        line = self.embed(inputs).mT  # [N, WIDTH, CELLS]
        return line, torch.zeros_like(line)

    def step(self, state: tuple, loop: int) -> tuple:
        line, cells = state
        return line, self.block(torch.cat([line, cells], 1)).tanh()

    def observe(self, state: tuple, fields: tuple) -> dict:
        hidden = state[1][:, :, 0]  # the first cell gives the answer
        shown = {"hidden": hidden}
        if "logits" in fields:
            shown["logits"] = self.head(hidden)
        return shown

    def select(self, state: tuple, rows: torch.Tensor) -> tuple:
        return tuple(part[rows] for part in state)


def lines(count: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Lines, their labels, and the distance to the wall or spring that settles each."""
    distance, wet = torch.randint(CELLS, (count, 1)), torch.randint(2, (count, 1))
    cells = torch.randint(3, (count, CELLS)).where(torch.arange(CELLS) > distance, EMPTY)
    return cells.scatter(1, distance, WALL + wet), wet[:, 0], distance[:, 0]


torch.manual_seed(0)
module = Flood()
inputs, labels, _ = lines(10_000)
print(hw.train(module, inputs, labels, steps=200, batch_size=128, lr=0.01))  # a loss at every loop
print(hw.check_adapter(module, lines(16)[0]))

model = hw.Model(module)
val, test = (
    model.record(inputs, labels=labels, difficulty=distance)
    for inputs, labels, distance in (lines(2000), lines(2000))
)
print(hw.diagnose(val, test, target=0.95).verdict)

policy = hw.calibrate(val, max_drop=0.01)
print(policy.calibration["statement"])

inputs, labels, _ = lines(1000)
predictions = model.predict(inputs, policy=policy)
accuracy = (predictions.answers == labels.numpy()).mean()
print(f"Live on new lines: {accuracy:.1%} right at a mean depth of {predictions.depths.mean():.2f}")
