import pytest
from helpers import tiny

from haltwise import InputError
from haltwise.experiments.folder import RunFolder
from haltwise.experiments.plan import plan_runs, stored_settings
from haltwise.experiments.recipe import read_recipe


def runs(source, *overrides):
    return plan_runs(read_recipe(str(source), overrides))


@pytest.mark.parametrize(
    ("recipe", "count"),
    [("quick", 2), ("paper-mano", 111), ("paper-mano-core", 57), ("paper-parity", 18), ("laptop", 42)],
)
def test_a_dry_run_lists_the_runs_and_their_cost(cli, recipe, count, tmp_path):
    plan = cli("study", recipe, "--dry-run", "--json", "--out", tmp_path / "out").json
    assert len({run["name"] for run in plan["runs"]}) == len(plan["runs"]) == count
    assert plan["seconds"] == pytest.approx(sum(run["seconds"] for run in plan["runs"]))
    assert not (tmp_path / "out").exists()


def test_paper_mano_has_the_papers_settings(cli):
    run = cli("study", "paper-mano", "--dry-run", "--json").json["runs"][0]
    paper = {
        "task": {
            "modulus": 23,
            "difficulty": [1, 10],
            "targets": "answer",
            "data": "fixed",
            "train_examples": 50_000,
        },
        "model": {"layers": 4, "heads": 4, "width": 512, "block": 32, "loops": 6, "bias": True, "tied": True},
        "train": {
            "steps": 40_000,
            "batch": 1024,
            "optimiser": "adamw",
            "lr": 5e-4,
            "warmup": 2000,
            "clip": 1.0,
        }
        | {"decay": "cosine", "final_lr_share": 0.1, "betas": [0.9, 0.98], "weight_decay": 0.1},
    }
    for section, settings in paper.items():
        assert {key: run["settings"][section][key] for key in settings} == settings
    assert run["parameters"] == 4 * 12 * 512**2
    # Six operations for each weight and token in each loop, and a little for attention and padding.
    assert 1 <= run["flops"] / (6 * run["parameters"] * 6 * run["tokens"]) < 1.2


def test_a_folder_goes_on_with_its_settings_when_a_built_in_recipe_changes(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("haltwise.experiments.recipe.BUILT_IN", tmp_path)
    command = "train", "tiny", "--out", tmp_path / "run"
    (tmp_path / "tiny.toml").write_text(tiny.RECIPE, encoding="utf-8")
    assert cli(*command, "--set", "train.lr=0.02").code == 0
    assert "train.lr was 0.02 and is now 0.01" in cli(*command).err  # the recipe is the same

    (tmp_path / "tiny.toml").write_text(tiny.RECIPE.replace("steps = 12", "steps = 14"), encoding="utf-8")
    for _ in range(2):
        outcome = cli(*command)
        assert outcome.code == 0 and "which are kept" in outcome.err
    assert stored_settings(RunFolder(tmp_path / "run")).train.steps == 12
    assert "train.steps was 12 and is now 13" in cli(*command, "--set", "train.steps=13").err


def test_a_students_first_changes_are_told_their_fix():
    with pytest.raises(InputError, match=r"is \[5, 6\]; raise it too, or set task.harder = \[\]"):
        runs("quick", "task.difficulty=[1,6]")
    assert runs("quick", "task.difficulty=[1,6]", "task.harder=[]")[0].settings.task.harder is None
    with pytest.raises(InputError, match="put this one inside another"):
        runs("quick", "grid.task.difficulty=[1,3]")


def test_a_path_in_an_override_starts_where_the_user_is(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "arc_easy").mkdir()
    for name in ("q.csv", "arc_easy/recipe.toml"):
        (tmp_path / name).touch()
    for key, typed, meant in (
        ("task", "q.csv", tmp_path / "q.csv"),
        ("task", "arc_easy", "arc_easy"),
        ("data", "arc_easy", tmp_path / "arc_easy"),
    ):
        (point,) = read_recipe("arc_easy/recipe.toml", [f"evaluate.{key}={typed}"]).points
        assert point.settings["evaluate"][key] == str(meant)


def test_overrides_pin_or_sweep_any_setting():
    assert [run.name for run in runs("quick", "objective.kind=detached")] == [
        "detached-linear-uniform-beta0.1-seed0"
    ]
    swept = runs("quick", "grid.seed=[1,2]", "grid.objective.kind=[fixed]", "grid.train.lr=[0.1, 0.2]")
    assert [(run.experiment, run.settings.seed) for run in swept] == [
        ("lr0.1", 1),
        ("lr0.2", 1),
        ("lr0.1", 2),
        ("lr0.2", 2),
    ]
    listed = runs("quick", "objective.prior=[1,1,1,1,1,5]", "task.difficulty=[2,3]")[0].settings
    assert (listed.objective.prior[-1], listed.task.difficulty) == (5, (2, 3))


def test_settings_that_an_objective_ignores_make_no_extra_runs():
    assert len(runs("quick", "grid.objective.beta=[0.1,0.2,0.3]")) == 1 + 3


def test_another_task_starts_from_its_own_defaults():
    assert runs("quick", "task.name=parity")[0].settings.task.difficulty == (1, 40)


def test_a_recipe_saved_on_windows_reads_the_same(tmp_path):
    (tmp_path / "a.toml").write_text(tiny.RECIPE, encoding="utf-8")
    (tmp_path / "b.toml").write_text(tiny.RECIPE, encoding="utf-8-sig", newline="\r\n")
    assert runs(tmp_path / "a.toml") == runs(tmp_path / "b.toml")


def test_grids_whose_runs_would_share_a_name_are_refused(tmp_path):
    grids = "[[grid]]\ntrain.lr = 0.1\n[[grid]]\ntrain.lr = 0.2\n"
    (tmp_path / "a.toml").write_text(tiny.RECIPE + grids, encoding="utf-8")
    with pytest.raises(InputError, match=r"give each \[\[grid\]\] a name"):
        runs(tmp_path / "a.toml")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.stpes=5", "unknown setting 'train.stpes'; did you mean 'train.steps'?"),
        ("task.modulos=5", "did you mean 'task.modulus'?"),
        ("task.path=a.csv", "task.path does not apply to mano"),
        ("task.name=manno", "did you mean 'mano'?"),
        ("modle.width=5", "did you mean 'model'?"),
        ("train.steps=0", "train.steps: input should be greater than 0, not 0"),
        ("train.steps=many", "train.steps: input should be a valid integer"),
        ("train.lr=nan", "train.lr: input should be a finite number"),
        ("model.heads=5", "must be a multiple of the heads"),
        ("model.block=8", "has 13 tokens, but model.block is 8"),
        ("objective.prior=1.5", "objective.prior: a geometric rate lies strictly between 0 and 1"),
        ("objective.prior=geometric", 'objective.prior: give "uniform", a geometric rate'),
        ("objective.prior=[1,2]", "lists 2 weights, but model.loops is 6"),
        ("objective.prior=[0,0,0,0,0,1]", "KL from a prior with a zero is infinite"),
        ("task.difficulty=[4,1]", "[least, greatest]"),
        ("task.harder=[3,6]", "must start above"),
        ("task.harder=[5,9999]", "the limit is 1,024"),
        ("model.loops=1", "nothing to decide"),
        ("analysis.max_drop=2", "analysis.max_drop: input should be less than 1"),
        ("train=5", "train is a table of settings"),
        ("steps", "key=value"),
        ("grid.seed=[]", "empty list"),
        (f"grid.seed={list(range(6000))}", "the limit is 10,000"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_setting_is_one_message_before_any_work(cli, tmp_path, override, message):
    outcome = cli("study", "quick", "--set", override, "--out", tmp_path / "out")
    assert (outcome.code, outcome.out, outcome.err.count("\n")) == (2, "", 1)
    assert message in outcome.err
    assert not (tmp_path / "out").exists()


def test_a_bad_recipe_is_named(cli, tmp_path):
    (tmp_path / "a.toml").write_text("[train]\nsteps = \n", encoding="utf-8")
    assert "a.toml: not valid TOML: Invalid value (at line 2" in cli("study", tmp_path / "a.toml").err
    assert "did you mean 'quick'?" in cli("study", "quik").err
    assert "b.toml: No such file" in cli("study", "b.toml").err
