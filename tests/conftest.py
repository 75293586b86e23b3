import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from helpers.made_up import write_questions
from helpers.tiny_encoder import LEARN, drawn, write_encoder, write_table
from helpers.tiny_lm import CONFIGS, open_model, write_checkpoint
from hypothesis import HealthCheck, settings

import haltwise as hw
from haltwise.cli import main
from haltwise.inference.recording import Recording
from haltwise.models.registry import MODELS
from haltwise.training.objectives import OBJECTIVES
from haltwise.utils import imports

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # some tests import ONNX Runtime themselves
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=30,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
torch.set_num_threads(1)  # the tests run in one process per core


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def test_data():
    """The folder of reference checkpoints and benchmark rows, which is not part of the repository."""
    if "HALTWISE_TEST_DATA" not in os.environ:
        pytest.skip("HALTWISE_TEST_DATA does not name the folder of reference checkpoints and data")
    return Path(os.environ["HALTWISE_TEST_DATA"]).resolve()


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def cli(capsys, monkeypatch):
    """Run a command in this process. Its sentences are not wrapped, so that tests can look for them."""
    monkeypatch.setattr("haltwise.cli.output.WIDTH", 10_000)

    def run(*arguments):
        capsys.readouterr()
        try:
            code = main([str(argument) for argument in arguments])
        except SystemExit as exit_:
            code = exit_.code
        return Outcome(code, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    return {family: write_checkpoint(tmp_path_factory.mktemp(family), family) for family in CONFIGS}


@pytest.fixture(params=list(CONFIGS))
def model(request, folders):
    return open_model(folders[request.param], seed=3 if request.param == "huginn" else None)


@pytest.fixture
def ouro(folders):
    return open_model(folders["ouro"])


@pytest.fixture
def looped_tokens(monkeypatch):
    """Counts the tokens that go through each of a model's loops."""

    def count(model):
        counts, run = [0] * model.loops, model._network.loop

        def loop(state, loop, context):
            counts[loop - 1] += state.shape[0] * state.shape[1]
            return run(state, loop, context)

        monkeypatch.setattr(model._network, "loop", loop)
        return counts

    return count


@pytest.fixture(scope="module")
def registered_routers():
    """The module examples/routers/methods.py, whose families are registered for one file of tests."""
    before = dict(MODELS.entries), dict(OBJECTIVES.entries), list(imports.EXTENSIONS)
    module = imports.import_source(str(Path(__file__).parents[1] / "examples/routers/methods.py"))
    for family in (
        module.mixture_of_depths.MixtureOfDepths,
        module.mixture_of_recursions.ExpertChoice,
        module.mixture_of_recursions.TokenChoice,
        module.loopformer.LoopFormer,
    ):
        MODELS.register(family)
    OBJECTIVES.register(module.loopformer.Shortcut)
    yield module
    MODELS.entries, OBJECTIVES.entries, imports.EXTENSIONS[:] = before


@pytest.fixture
def questions(tmp_path):
    return write_questions(tmp_path / "questions.csv")


@pytest.fixture
def no_pages(monkeypatch):
    """Drawing takes longer than all the rest."""
    monkeypatch.setattr("haltwise.commands.write_page", lambda page, folder: None)


@pytest.fixture
def quick(monkeypatch, no_pages):
    """For tests of the recording: no page, and no refitted gates."""
    monkeypatch.setattr("haltwise.analysis.diagnose.fit_gates", lambda record: [])


class Scored(list):
    """The ids of the rows that were recorded. It raises `stop` once there are `most`."""

    most, stop = float("inf"), KeyboardInterrupt


@pytest.fixture
def scored(monkeypatch):
    seen, record = Scored(), Recording._record

    def counted(self, items, inputs):
        if len(seen) >= seen.most:
            raise seen.stop
        rows = record(self, items, inputs)
        seen.extend(self.recorder.columns["ids"][rows].tolist())
        return rows

    monkeypatch.setattr(Recording, "_record", counted)
    return seen


@pytest.fixture
def write(tmp_path):
    """Save text or bytes as they are, and rows in the format that the name's suffix asks for."""

    def save(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, list) and path.suffix == ".parquet":
            pq.write_table(pa.Table.from_pylist(content), path)
            return path
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.fixture(scope="session")
def fine_tuned(tmp_path_factory):
    """A folder with a tiny ALBERT `base`, the table `train.csv`, and their certified fine-tuning `run`."""
    folder = tmp_path_factory.mktemp("fine-tuned")
    write_encoder(folder / "base", "albert", "AutoModel", spread=0.1)
    table = write_table(folder / "train.csv", drawn(2500))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("haltwise.commands.write_page", lambda page, folder: None)
        hw.finetune(folder / "base", table, out=folder / "run", max_drop=0.03, overrides=LEARN, device="cpu")
    return folder


@pytest.fixture
def in_copy(fine_tuned, tmp_path, monkeypatch):
    """Work in a copy of that folder."""
    monkeypatch.chdir(shutil.copytree(fine_tuned, tmp_path / "copy"))
