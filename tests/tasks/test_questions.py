import json
import re
import subprocess
import sys

import pytest
from helpers.questions import format_like

from haltwise.tasks.multiple_choice import load_task
from haltwise.tasks.options import QuestionOptions
from haltwise.utils.errors import InputError

CHOICES = [["007", "None", "NA"], ["yes", "no"]]
LISTED = [{"question": f"Q{n}?", "choices": CHOICES[n], "answer": [2, 0][n]} for n in range(2)]
NESTED = [
    {
        "question": {
            "stem": f"Q{n}?",
            "choices": [{"text": text, "label": str(at)} for at, text in enumerate(CHOICES[n], 1)],
        },
        "answerKey": "31"[n],
    }
    for n in range(2)
]
REVIEWS = "review,stars\n" + "".join(f"film {n},{n % 2}\n" for n in range(10))


def load(path, **options):
    return load_task(path, QuestionOptions(**options))


def everything(splits):
    return sorted([*splits.validation.questions, *splits.test.questions], key=lambda question: question.id)


def wide(first, second, header="question,A,B,C,answer"):
    return f"{header}\nQ0?,007,None,NA,{first}\nQ1?,yes,no,,{second}\n"


def many(count):
    return [{"id": n, "question": f"Q{n}?", "choices": ["x", "y"], "answer": "A"} for n in range(count)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("q.csv", wide("C", "A")),
        ("q.csv", wide("(c)", "Option A")),
        ("q.csv", wide(2, 0, "Text,Choice 0,Choice 1,Choice 2,Label")),
        ("q.csv", wide("3.0", "1.0", "question,option_a,option_b,option_c,Correct Answer")),
        ("q.csv", wide("NA", "Yes", "question,choice1,choice2,choice3,answer")),
        ("q.csv", 'question;choices;answer\nQ0?;["007", "None", "NA"];C\nQ1?;[\'yes\', \'no\'];A\n'),
        ("q.jsonl", LISTED),
        ("q.jsonl", [row | {"category": "trivia"} for row in LISTED]),
        ("q.jsonl", NESTED),
        ("q.parquet", LISTED),
    ],
)
def test_questions_read_the_same_in_every_layout(write, name, content):
    splits = load(write(name, content))
    assert [(q.id, q.prompt(), q.choices, q.answer) for q in everything(splits)] == [
        ("1", "Question: Q0?\nAnswer:", (" 007", " None", " NA"), 2),
        ("2", "Question: Q1?\nAnswer:", (" yes", " no"), 0),
    ]
    assert splits.test.prompt == {"template": "Question: {question}\nAnswer:"}
    assert splits.test.normalisation == "characters"


@pytest.mark.parametrize(
    ("header", "options", "unread"),
    [
        ("question,Option A,Option B,Option C (if any),answer", {}, "option_c_(if_any)"),
        ("question,choice1,choice2,choise3,answer", {}, "choise3"),
        ("question,A,B,C,answer", {"classes": ("good", "bad")}, "a, b, c"),
        ("question,choice1,choice2,answer,choice 3 (rare)", {}, "choice_3_(rare)"),
        ("question,A,B,answer,Plan C", {}, None),
    ],
)
def test_a_column_that_looks_like_a_choice_is_not_dropped(write, header, options, unread):
    path = write("q.csv", f"{header}\nQ0?,x,y,A,A\nQ1?,x,y,B,B\n")
    if unread:
        with pytest.raises(InputError, match=re.escape(unread)):
            load(path, **options)
    named = {"text_column": "question"} if options else {"choice_columns": header.split(",")[1:3]}
    assert [question.answer for question in everything(load(path, **options, **named if unread else {}))] == [
        0,
        1,
    ]


def test_answers_refer_to_the_files_own_letters(write):
    rows = [{"question": f"Q{n}?", "choices": {"B": "no", "A": "yes"}, "answer": "A"} for n in range(2)]
    assert {(q.choices, q.answer) for q in everything(load(write("q.jsonl", rows)))} == {((" no", " yes"), 1)}


@pytest.mark.parametrize(
    ("content", "readings"),
    [
        (wide(2, 1), {"from-0": [2, 1], "from-1": [1, 0]}),
        ("question,A,B,answer\n1+1,2,1,2\n0+1,2,1,1\n", {"from-1": [1, 0], "text": [0, 1]}),
        ("question,A,B,answer\nfirst,B,A,A\nsecond,B,A,B\n", {"letter": [0, 1], "text": [1, 0]}),
    ],
)
def test_ambiguous_answers_name_the_options_that_settle_them(write, content, readings):
    path = write("q.csv", content)
    with pytest.raises(InputError, match="line 2: .*" + " or ".join(f"--answers {f}" for f in readings)):
        load(path)
    for form, answers in readings.items():
        assert [question.answer for question in everything(load(path, answers=form))] == answers


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        (wide("C", "C"), {}, "line 3: the answer 'C' is none of the 2 choices"),
        (wide(3, 0), {}, "none of the 3 choices"),
        ("question,choices,answer\nQ0?,['007' 'None' 'NA'],C\n", {}, "line 2: .*no commas"),
        (wide("C", "A").replace("None", ""), {}, "line 2: choice 2 is empty"),
        (wide("B", "A", "question,A,B,D,answer"), {}, "before the column 'd'"),
        (wide("B", "A", "question,B,C,D,answer"), {}, "before the column 'b'"),
        (wide("C", "A", "question,one,two,three,answer"), {}, "--choice-columns"),
        (wide("C", "A", "stem,A,B,C,answer"), {}, "--text-column"),
        (wide("C,C", "A,A", "question,A,B,C,answer,label"), {}, "--answer-column"),
        (wide("C,7", "A,7", "question,A,B,C,answer,id"), {}, "line 3: the id '7' is also on line 2"),
        (wide('C,"1,234"', "A,2", "question,A,B,C,answer,difficulty"), {}, "line 2: the difficulty"),
        (wide("C", "A"), {"answer_column": "anser"}, "did you mean 'answer'"),
        (wide("C", "A"), {"shots": 1}, "at least two different questions"),
        (wide("C", "A"), {"template": "{question.__class__}"}, "unknown column"),
        (wide("C", "A"), {"template": "{question!r:>99999999}"}, "unknown column"),
        (wide("C", "A"), {"template": "{question} {answer}"}, "gives the answer away"),
        (wide("C", "A"), {"template": "Well?"}, "names no column"),
        (wide("C", "A"), {"extra_validation": 1}, "--extra-validation does not apply"),
    ],
)
def test_bad_questions_are_refused(write, content, options, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        load(write("q.csv", content), **options)
    assert "q.csv" in str(refusal.value)


@pytest.mark.parametrize(
    ("change", "template", "cause"),
    [
        ({"question": "x" * 100_001}, None, "line 1: .* at most 100,000"),
        ({"question": "x" * 60_000}, "{question}{question}", "at most 100,000"),
        ({"choices": list(range(257))}, None, "line 1: .* 2 to 256 choices"),
        ({"choices": list(range(27))}, "{question}{choices}", "only 26 letters"),
        ({"question": "\ud83d"}, None, "line 1: .*surrogate"),
    ],
)
def test_limits(write, change, template, cause):
    with pytest.raises(InputError, match=cause):
        load(write("q.jsonl", [many(1)[0] | change, many(2)[1]]), template=template)


def test_a_template_can_list_the_choices_and_leaves_braces_in_cells_alone(write):
    rows = [row | {"Topic Name": "{question}", "difficulty": "Hard"} for row in LISTED]
    splits = load(
        write("q.jsonl", rows), template=r"{{{Topic name}}} {question}\n{choices}\nSo: ", header="Go"
    )
    question = everything(splits)[1]
    assert question.prompt() == "Go\n\n{{question}} Q1?\nA. yes\nB. no\nSo:"
    assert (question.choices, question.names, question.difficulty) == ((" A", " B"), ("yes", "no"), 3)
    assert splits.test.normalisation == "none"


def test_unlabelled_questions_get_a_warning_and_give_no_shots(write, caplog):
    path = write("q.jsonl", [{"question": f"Q{n}", "A": "x", "B": "y"} for n in range(4)])
    assert [question.answer for question in everything(load(path))] == [None] * 4
    assert "no answers" in caplog.text
    with pytest.raises(InputError, match="--shots 0"):
        load(path, shots=1)


def test_classes_are_the_labels_whatever_their_case_or_encoding(write, caplog):
    path = write("c.csv", "text,label\na,gai\nb,Gai\nc,gai\nd,caf\u00e9\ne,cafe\u0301\nf,gai.\n")
    questions = everything(load(path))
    assert (questions[0].text, questions[0].choices) == ("Text: a\nLabel:", (" café", " gai", " gai."))
    assert [question.answer for question in questions] == [1, 1, 1, 0, 0, 2]
    assert "'gai' and 'gai.'" in caplog.text


@pytest.mark.parametrize("seed", range(3))
def test_duplicates_stay_together_and_shots_stay_out(write, seed):
    twins = [row | {"id": f"t{row['id']}", "question": row["question"].lower()} for row in many(10)]
    splits = load(write("q.jsonl", many(20) + twins), shots=4, seed=seed, validation_fraction=0.25)
    validation, test = (
        {q.text.lower() for q in split.questions} for split in (splits.validation, splits.test)
    )
    shots = {shot.lower().removesuffix(" x\n\n") for shot in splits.test.questions[0].shots}
    assert (len(shots), len(validation), len(test), len(shots | validation | test)) == (4, 4, 12, 20)
    group = {question.id: question.group for question in everything(splits)}
    twinned = [id_ for id_ in group if f"t{id_}" in group]
    assert all(group[id_] == group[f"t{id_}"] != "" for id_ in twinned)
    assert len(set(group.values())) == len(twinned) + 1


def test_the_seed_decides_the_split_and_a_limit_only_samples_it(write):
    path = write("q.jsonl", many(40))
    whole, some, fewer = (load(path, shots=2, limit=limit).test for limit in (None, 8, 3))
    assert set(fewer.questions) < set(some.questions) < set(whole.questions)
    assert len(some.questions) == 8
    assert some.questions != whole.questions[:8]
    assert some.prompt == whole.prompt == load(path, shots=2).validation.prompt
    assert set(load(write("r.jsonl", many(40)[::-1]), shots=2).test.questions) == set(whole.questions)
    assert load(path, seed=1).test.questions != load(path).test.questions


def test_the_stored_prompt_alone_formats_new_questions(write):
    path = write("c.csv", REVIEWS)
    test = load(path, template="{review} is", answer_column="stars", classes=("bad", "good"), shots=2).test
    prompt = json.loads(json.dumps(test.prompt))
    again = format_like(path, prompt)
    assert set(test.questions) < set(again)
    assert [question.answer for question in again] == [0, 1] * 5
    path.unlink()
    (new,) = format_like(write("new.csv", "Review\nA joy\n"), prompt)
    assert (new.text, new.choices, new.answer) == ("A joy is", (" bad", " good"), None)
    assert new.shots == test.questions[0].shots


def test_a_misspelt_task_gets_a_suggestion():
    with pytest.raises(InputError, match="did you mean 'hellaswag'"):
        load_task("helaswag")


def test_questions_need_no_pytorch():
    script = "import sys, haltwise.tasks.multiple_choice; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
