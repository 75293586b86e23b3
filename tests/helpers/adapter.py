"""A user's file with an adapter for texts, which tests copy and name as FILE.py:NAME."""

import torch
from torch import nn

NAMES = ("ant", "bee", "cat")


class Letters(nn.Module):
    """Is a, b or c the commonest letter? Each loop reads two more, so a clear start stops early."""

    loops, class_names = 4, NAMES

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(3.0))
        self.stepped = []  # each step's loop, rows and padded length

    def start(self, texts):
        letters = [torch.tensor(["abc".index(letter) + 1 for letter in text]) for text in texts]
        return nn.utils.rnn.pad_sequence(letters, batch_first=True), torch.zeros(len(texts), 3)

    def step(self, state, loop):
        letters, counts = state
        self.stepped.append((loop, *letters.shape))
        read = letters[:, 2 * loop - 2 : 2 * loop]
        return letters, counts + nn.functional.one_hot(read, 4)[..., 1:].sum(1)

    def observe(self, state, fields):
        return {"logits": self.scale * state[1] - torch.arange(3) / 10}

    def select(self, state, rows):
        return tuple(part[rows] for part in state)

    def merge(self, states):
        rows = [row for letters, _ in states for row in letters]
        return nn.utils.rnn.pad_sequence(rows, batch_first=True), torch.cat([counts for _, counts in states])


def load():
    return Letters()


def plain(texts):
    return [NAMES[max(range(3), key=lambda letter: text[:8].count("abc"[letter]))] for text in texts]


def texts(count, seed=0, longest=12):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(3, longest + 1, (count,), generator=generator).tolist()
    weights = torch.rand(count, 3, generator=generator) ** 4
    return [
        "".join("abc"[letter] for letter in row.multinomial(length, True, generator=generator))
        for row, length in zip(weights, lengths, strict=True)
    ]
