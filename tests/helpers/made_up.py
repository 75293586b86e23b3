"""Files of made-up questions."""

import json
import random

WORDS = ["red", "green", "blue", "None", "007", "a dog", "=1+1", "the sea"]


def drawn(count, seed):
    """Each question's text, two or three choices, and answer."""
    generator = random.Random(seed)
    for number in range(count):
        choices = generator.sample(WORDS, 2 + (number % 7 == 3))
        yield f"Is it {seed}.{number * 37}?", choices, generator.choice("AB")


def write_questions(path, count=40, *, labelled=True, seed=0):
    lines = ["id,question,A,B,C" + ",answer" * labelled]
    for number, (text, choices, answer) in enumerate(drawn(count, seed)):
        lines.append(",".join([f"q{number}", text, *[*choices, ""][:3], *[answer] * labelled]))
    path.write_text("\n".join(lines), encoding="utf-8")
    return path


def write_arc(folder, name="arc_easy", count=12):
    """In the hub's columns."""
    (folder / name).mkdir(parents=True)
    for seed, split in enumerate(("train", "validation", "test")):
        rows = [
            {
                "id": f"{split}{number}",
                "question": text,
                "choices": {"text": choices, "label": list("ABC")[: len(choices)]},
                "answerKey": answer,
            }
            for number, (text, choices, answer) in enumerate(drawn(count, seed))
        ]
        (folder / name / f"{split}.jsonl").write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
    return folder
