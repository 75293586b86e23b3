import pytest
from language.tiny import CONFIGS, open_model, write_checkpoint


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
