"""Finding and opening checkpoints, and refusing the broken ones."""

import shutil

import pytest
import torch
from helpers.tiny_lm import altered, open_model, write_json
from safetensors.torch import load_file, save_file
from tqdm import tqdm

from haltwise import InputError, Policy
from haltwise.models.lm.checkpoint import locate

NORM = "model.norm.weight"


@pytest.mark.parametrize(
    ("family", "config", "message"),
    [
        ("ouro", {"model_type": "gpt2"}, "model_type 'gpt2' is not implemented"),
        ("ouro", {"hidden_act": "gelu"}, "hidden_act = 'gelu' is not implemented"),
        ("ouro", {"use_sliding_window": True}, "use_sliding_window"),
        ("ouro", {"layer_types": ["sliding_attention"] * 2}, "layer_types"),
        ("ouro", {"early_exit_step": 1}, "early_exit_step"),
        ("ouro", {"early_exit_threshold": 0.5}, "early_exit_threshold"),
        ("ouro", {"hidden_size": None}, "hidden_size is missing"),
        ("ouro", {"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ("ouro", {"num_key_value_heads": 3}, "multiple of"),
        ("ouro", {"eos_token_id": 9999}, "eos_token_id 9999"),
        ("llama", {"rope_scaling": {"rope_type": "yarn", "factor": 2}}, "'yarn' is not implemented"),
        ("llama", {"sliding_window": 16}, "sliding_window"),
        ("llama", {"attention_bias": True}, "attention_bias"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("huginn", {"injection_type": "add"}, "injection_type"),
    ],
)
def test_options_that_are_not_implemented(folders, tmp_path, family, config, message):
    with pytest.raises(InputError, match=rf"config\.json: .*{message}"):
        open_model(altered(folders[family], tmp_path, config=config))


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        ("ouro", lambda tensors: tensors.pop(NORM), f"lack the tensor {NORM}"),
        ("ouro", lambda tensors: tensors.update(extra=torch.ones(1)), "unexpected tensor extra"),
        ("ouro", lambda tensors: tensors.update({NORM: torch.ones(31)}), r"is \[31\], but .* \[32\]"),
        ("ouro", lambda tensors: tensors.update({NORM: torch.ones(32, dtype=torch.int8)}), "quantised"),
        ("ouro", lambda tensors: tensors[NORM][5].fill_(torch.nan), "NaN"),
        ("llama", lambda tensors: tensors.update({"lm_head.weight": torch.ones(259, 32)}), "lm_head"),
        ("huginn", lambda tensors: tensors.update(freqs_cis=torch.ones(1, 512, 1, 4, 2)), "freqs_cis"),
    ],
)
def test_wrong_tensors(folders, tmp_path, family, change, message):
    with pytest.raises(InputError, match=message):
        open_model(altered(folders[family], tmp_path, weights=change))


def test_a_tied_head_may_be_stored(folders, tmp_path):
    def store(tensors):
        tensors["lm_head.weight"] = tensors["transformer.wte.weight"].clone()

    copy = altered(folders["huginn"], tmp_path, weights=store)
    assert open_model(copy)._runner.fingerprint == open_model(folders["huginn"])._runner.fingerprint


@pytest.mark.parametrize(
    "name", ["model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json"]
)
def test_truncated_files(folders, tmp_path, name):
    path = altered(folders["ouro"], tmp_path) / name
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match=f"{name}: truncated"):
        open_model(tmp_path)


def test_pickles_are_refused(folders, tmp_path):
    (altered(folders["ouro"], tmp_path) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match="never loaded; convert them"):
        open_model(tmp_path)


def test_shards(folders, tmp_path):
    folder = altered(folders["ouro"], tmp_path / "model")
    tensors = load_file(folders["ouro"] / "model.safetensors")
    (folder / "model.safetensors").unlink()
    save_file({NORM: tensors.pop(NORM)}, folder / "a.safetensors")
    save_file(tensors, folder / "b.safetensors")

    def open_with(first):
        shards = dict.fromkeys(tensors, "b.safetensors") | {NORM: first}
        write_json(folder / "model.safetensors.index.json", {"weight_map": shards})
        return open_model(folder)

    assert open_with("a.safetensors")._runner.fingerprint == open_model(folders["ouro"])._runner.fingerprint
    for outside in ("../a.safetensors", "..\\a.safetensors", str(tmp_path / "a.safetensors"), ".."):
        with pytest.raises(InputError, match="outside the folder"):
            open_with(outside)
    with pytest.raises(InputError, match=r"c\.safetensors: no such file"):
        open_with("c.safetensors")


def test_the_fingerprint_follows_what_decides_the_outputs(folders, tmp_path):
    assert (
        open_model(folders["ouro"], dtype=torch.float16)._runner.fingerprint
        == open_model(folders["ouro"])._runner.fingerprint
    )
    models = [
        open_model(folders["ouro"]),
        open_model(folders["ouro"], loops=3),
        open_model(altered(folders["ouro"], tmp_path / "a", config={"rope_theta": 10.0})),
        open_model(altered(folders["ouro"], tmp_path / "b", weights=lambda tensors: tensors[NORM].mul_(2))),
        *(open_model(folders["llama"], exits=exits) for exits in ([1], [2])),
        *(open_model(folders["huginn"], seed=seed) for seed in (None, 0, 1)),
    ]
    assert len({model._runner.fingerprint for model in models}) == len(models)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("ouro", {"exits": [1]}, "exits does not apply"),
        ("llama", {"seed": 1}, "seed does not apply"),
        ("llama", {"exits": [0, 2]}, "from 1 to 4"),
        ("llama", {"exits": 2}, "a list"),
        ("huginn", {"loops": 0}, "loops must be"),
        ("huginn", {"seed": -1}, "seed must be"),
    ],
)
def test_wrong_options(folders, family, options, message):
    with pytest.raises(InputError, match=message):
        open_model(folders[family], **options)


def test_more_loops_than_in_training_never_run_unannounced(folders, ouro, caplog):
    with pytest.raises(InputError, match="beyond the full depth, 4"):
        ouro.predict([("a", [" b", " c"])], policy=Policy.fixed(5))
    assert open_model(folders["ouro"], loops=6).score("a", [" b"]).shape == (6, 1)
    assert "trained with 4 loops" in caplog.text


def test_a_checkpoints_code_is_never_run(folders, tmp_path):
    code = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    altered(folders["ouro"], tmp_path, config={"auto_map": code})
    (tmp_path / "own.py").write_text("raise SystemExit", encoding="utf-8")
    classes = {"AutoTokenizer": ["own.Own", None]}
    for settings in ({}, {"tokenizer_class": "GPT2Tokenizer", "auto_map": classes}):
        write_json(tmp_path / "tokenizer_config.json", settings)
        assert open_model(tmp_path).score("a", [" b"]).shape == (4, 1)
    write_json(tmp_path / "tokenizer_config.json", {"tokenizer_class": "Own", "auto_map": classes})
    with pytest.raises(InputError, match="Own is the checkpoint's own code"):
        open_model(tmp_path)


def test_folders(folders, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine").mkdir()
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: pytest.fail("asked the hub"))
    assert locate(str(folders["ouro"])) == folders["ouro"]
    for mistyped in ("./modle", "runs/modle", "mine/modle", "a/b/c", "model.py", tmp_path / "a"):
        with pytest.raises(InputError, match="no such folder"):
            locate(mistyped)
    with pytest.raises(InputError, match="give the checkpoint's folder"):
        locate(folders["ouro"] / "config.json")
    with pytest.raises(InputError, match="only a hub name has a revision"):
        locate(folders["ouro"], "main")


@pytest.mark.parametrize(
    ("error", "message"),
    [
        ("RepositoryNotFoundError", "neither a folder nor a model on the hub"),
        ("RevisionNotFoundError", "no revision 'v2'"),
        ("GatedRepoError", "gated"),
        ("LocalEntryNotFoundError", "could not be reached"),
    ],
)
def test_hub_errors(monkeypatch, error, message):
    import huggingface_hub

    def fail(*_, **__):
        kind = getattr(huggingface_hub.errors, error)
        raise kind.__new__(kind)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail)
    with pytest.raises(InputError, match=f"owner/name .*{message}"):
        locate("owner/name", "v2")


def test_only_data_is_downloaded(folders, monkeypatch):
    import huggingface_hub
    from huggingface_hub.utils import filter_repo_objects

    wanted = ["config.json", "model-00001-of-00002.safetensors", "tokenizer.json", "chat_template.jinja"]
    wanted += ["additional_chat_templates/tool_use.jinja"]
    offered = [*wanted, "modeling_ouro.py", "pytorch_model.bin", "models/other.safetensors"]

    def download(name, *, revision, tqdm_class=None, **patterns):
        assert list(filter_repo_objects(offered, **patterns)) == wanted
        return folders["ouro"]

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, **__: folders["ouro"] / "config.json")
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert locate("owner/name") == folders["ouro"]


def test_only_a_real_download_shows_its_progress(folders, tmp_path, monkeypatch, capsys):
    import huggingface_hub

    def download(name, *, tqdm_class=tqdm, **_):
        list(tqdm_class(range(3), desc="Fetching"))
        return folders["ouro"]

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    shutil.copy(folders["ouro"] / "config.json", tmp_path)
    for cache, shows in [(tmp_path, True), (folders["ouro"], False)]:
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, at=cache, **__: at / "config.json")
        locate("owner/name")
        assert ("Fetching" in capsys.readouterr().err) == shows


def test_a_failed_download_is_a_message(monkeypatch):
    import huggingface_hub

    def fail(*_, **__):
        raise RuntimeError("Data processing error: CAS service error")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail)
    with pytest.raises(InputError, match=r"CAS service error.*HF_HUB_DISABLE_XET"):
        locate("owner/name")


@pytest.fixture
def cached(folders, tmp_path, monkeypatch):
    """Puts a tiny Ouro in an empty cache under a hub name, with the hub switched off."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)

    def put(name):
        repository = tmp_path / "cache" / f"models--{name.replace('/', '--')}"
        (repository / "refs").mkdir(parents=True)
        (repository / "refs/main").write_text("a" * 40, encoding="utf-8")
        return altered(folders["ouro"], repository / "snapshots" / ("a" * 40))

    return put


def test_a_hub_name_needs_no_owner(cached):
    folder = cached("tiny-base-uncased")
    assert locate("tiny-base-uncased") == folder


def test_a_folder_named_like_an_owner_does_not_hide_a_cached_model_or_a_revision(cached, tmp_path):
    (tmp_path / "owner").mkdir()
    with pytest.raises(InputError, match=r"no such folder.*revision main"):
        locate("owner/name")
    with pytest.raises(InputError, match="could not be reached"):
        locate("owner/name", "main")
    folder = cached("owner/name")
    assert locate("owner/name") == folder


@pytest.mark.parametrize("lost", ["model.safetensors", "tokenizer.json", "a shard"])
def test_a_partial_cache_is_blamed_on_the_connection(cached, lost):
    folder = cached("owner/name")
    if lost == "a shard":
        (folder / "model.safetensors").rename(folder / "model-1.safetensors")
        shards = {"a": "model-1.safetensors", "b": "model-2.safetensors"}
        write_json(folder / "model.safetensors.index.json", {"weight_map": shards})
    else:
        (folder / lost).unlink()
    with pytest.raises(InputError, match=r"cache lacks.*connection"):
        locate("owner/name")


def test_a_vocabulary_is_downloaded_where_there_is_no_tokenizer_json(folders, tmp_path, monkeypatch):
    from huggingface_hub.utils import filter_repo_objects

    offered = ["vocab.txt", "vocab.json", "merges.txt", "spiece.model", "tokenizer.model"]
    (altered(folders["ouro"], tmp_path) / "tokenizer.json").unlink()

    def download(name, *, revision, tqdm_class=None, **patterns):
        for file in filter_repo_objects(offered, **patterns):
            (tmp_path / file).touch()
        return tmp_path

    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: tmp_path / "config.json")
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert all((locate("owner/name") / file).is_file() for file in offered)
