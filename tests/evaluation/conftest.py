import pytest
from evaluation.made_up import write_questions
from language.tiny import write_checkpoint

from haltwise.experiments.evaluation import conduct, grid
from haltwise.experiments.evaluation.recording import Recording


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    root = tmp_path_factory.mktemp("checkpoints")
    return {family: write_checkpoint(root / family, family) for family in ("ouro", "llama", "huginn")}


@pytest.fixture
def questions(tmp_path):
    return write_questions(tmp_path / "questions.csv")


@pytest.fixture
def no_pages(monkeypatch):
    """Drawing takes longer than all the rest."""
    for module in (conduct, grid):
        monkeypatch.setattr(module, "write_report", lambda folder: None)


@pytest.fixture
def quick(monkeypatch, no_pages):
    """For tests of the recording: no page, and no refitted gates."""
    monkeypatch.setattr("haltwise.analysis.diagnose.fit_gates", lambda record: [])


class Scored(list):
    """The ids of the questions that were recorded. It raises `stop` once there are `most`."""

    most, stop = float("inf"), KeyboardInterrupt


@pytest.fixture
def scored(monkeypatch):
    seen, record = Scored(), Recording.record

    def counted(self, batch):
        if len(seen) >= seen.most:
            raise seen.stop
        made = record(self, batch)
        seen.extend(made.ids.tolist())
        return made

    monkeypatch.setattr(Recording, "record", counted)
    return seen
