"""Print a CSV of made-up support tickets, to try `haltwise finetune` without data of your own.

python examples/tickets.py > tickets.csv
"""

import csv
import itertools
import random
import sys

THINGS = ("card", "phone", "order", "laptop", "parcel", "charger", "ticket", "key")
PROBLEMS = {
    "late": ("my {} has not arrived", "where is my {}", "I am still waiting for the {}", "no {} came"),
    "broken": ("my {} does not work", "the {} arrived broken", "my {} is cracked", "the {} came in pieces"),
    "lost": ("I lost my {}", "my {} was stolen", "I cannot find my {}", "I left the {} on a train"),
    "refund": ("refund my {}", "I paid twice for the {}", "can I return the {}", "I do not want the {}"),
}
OPENINGS = ("", "Hello, ", "Sorry, but ", "Urgent: ", "Good morning, ")
ENDINGS = ("", ", please help", ", thank you", " and I am upset")

rows = [
    (opening + problem.format(thing) + ending, label)
    for label, problems in PROBLEMS.items()
    for problem, thing, opening, ending in itertools.product(problems, THINGS, OPENINGS, ENDINGS)
]
random.Random(0).shuffle(rows)
csv.writer(sys.stdout, lineterminator="\n").writerows([("text", "label"), *rows])
