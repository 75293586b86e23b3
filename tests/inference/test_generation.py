"""Generation against the naive decoders, and its stops, streams, samples and chats."""

import io
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import naive_lm as naive
from helpers.tiny_lm import altered, byte_tokenizer, middling, open_model, write_json
from hypothesis import given
from hypothesis import strategies as st

from haltwise import InputError, Policy
from haltwise.inference.generation import decoder as cache
from haltwise.inference.generation.generator import Continuation, Decoding, sample
from haltwise.models.lm.tokenizer import Tokenizer

PROMPTS = ["Once upon a time", "A", "2 + 2 =", "Once upon", "Hi there"]


def written(model, prompts=PROMPTS, **options):
    made = model.generate(prompts, **{"max_new_tokens": 10, "stop_tokens": ()} | options)
    return [one.token_ids.tolist() for one in made]


def check_against_the_uncached_decoder(model):
    expected = [naive.uncached(model, prompt, 10) for prompt in PROMPTS]
    assert written(model) == written(model, batch_size=2) == expected
    for policy, drafts in [(middling(model, "entropy"), 3), (Policy.fixed(1), 1), (Policy.fixed(3), 16)]:
        assert written(model, policy=policy, lossless=True, draft_tokens=drafts) == expected
    stops = [expected[0][2], expected[3][5]]  # rows now finish at different times
    cut = [ids[: next((at + 1 for at, token in enumerate(ids) if token in stops), 10)] for ids in expected]
    assert written(model, stop_tokens=stops) == cut
    assert written(model, stop_tokens=stops, policy=Policy.fixed(3), lossless=True) == cut


def test_full_depth_and_lossless_mode_equal_the_uncached_decoder(model):
    check_against_the_uncached_decoder(model)


@pytest.mark.parametrize("name", ["tiny-ouro", "tiny-huginn"])
def test_the_same_on_the_reference_checkpoints(test_data, name):
    model = open_model(test_data / "checkpoints" / name)
    check_against_the_uncached_decoder(model)
    check_against_the_naive_cache_rule(model, middling(model, "top1"))


def check_against_the_naive_cache_rule(model, policy):
    made = model.generate(PROMPTS[1:], max_new_tokens=8, policy=policy, stop_tokens=())
    for prompt, one in zip(PROMPTS[1:], made, strict=True):
        assert (one.token_ids.tolist(), one.depths.tolist()) == naive.with_exits(model, prompt, 8, policy)
    assert len({depth for one in made for depth in one.depths}) > 1


@pytest.mark.parametrize(("readout", "cap"), [("margin", None), ("kl", 3), ("hidden_cosine", None)])
def test_exits_follow_the_cache_rule(model, readout, cap):
    check_against_the_naive_cache_rule(model, middling(model, readout, max_depth=cap))


def test_exits_by_the_gate_and_at_a_fixed_depth(ouro):
    check_against_the_naive_cache_rule(ouro, middling(ouro, "gate"))
    check_against_the_naive_cache_rule(ouro, Policy.fixed(2))


def test_exited_tokens_and_finished_rows_cost_no_loops(model, looped_tokens):
    prompts, policy = ["ab", "cd", "ef"], middling(model, "entropy")
    stop = written(model, prompts, policy=policy)[0][3]
    counts = looped_tokens(model)
    made = model.generate(prompts, max_new_tokens=10, policy=policy, stop_tokens=[stop])
    depths = np.concatenate([one.depths[1:] for one in made])
    assert len(depths) < 27
    assert counts == [6 + (depths >= loop).sum() for loop in range(1, 5)]


def test_costs(folders):
    def cost(family, policy):
        [made] = open_model(folders[family]).generate(["a"], max_new_tokens=2, policy=policy, stop_tokens=())
        return 2 * made.cost - 4

    assert cost("ouro", Policy.fixed(1)) == 1
    keys_and_values, layer = 2 * 32 * 16, 2 * 32 * 16 + 2 * 32 * 32 + 3 * 32 * 48 + 2 * 32
    assert cost("llama", Policy.fixed(1)) == pytest.approx(1 + 3 * keys_and_values / layer)
    coda = open_model(folders["huginn"])._network.logits_cost
    assert cost("huginn", Policy("top1", 2)) == pytest.approx(4 + 3 * coda)


def test_the_acceptance_rate(ouro):
    options = {"max_new_tokens": 11, "stop_tokens": (), "lossless": True}
    [perfect] = ouro.generate(["Once"], policy=Policy.fixed(4), **options)
    assert (perfect.drafted, perfect.acceptance_rate) == (8, 1)
    [poor] = ouro.generate(["Once"], policy=Policy.fixed(1), **options)
    assert poor.accepted == (poor.depths == 1).sum() < poor.drafted
    assert ouro.generate(["Once"])[0].acceptance_rate is None


def test_generation_may_fill_the_context(model):
    options = {"prompts": ["a" * 504, "b"], "max_new_tokens": 8}
    assert written(model, **options, policy=Policy.fixed(3), lossless=True) == written(model, **options)


def test_a_batch_is_as_large_as_its_cache_allows(ouro, monkeypatch):
    monkeypatch.setattr(cache, "DEFAULT_BYTES", cache.Cache(ouro._network, 3, 20).kv.nbytes)
    assert [cache.rows_that_fit(ouro._network, length) for length in (20, 21, 500)] == [3, 2, 1]


def test_sampling_is_seeded_and_independent_of_batching(ouro):
    options = {"temperature": 1.0, "top_p": 0.9, "seed": 5}
    together = written(ouro, **options)
    assert together == [written(ouro, [prompt], **options)[0] for prompt in PROMPTS]
    assert together != written(ouro, **options | {"seed": 6})
    first, second = written(ouro, ["A", "A"], **options)
    assert first == together[1] != second
    assert written(ouro, temperature=1e-60) == written(ouro, temperature=1, top_p=1e-6) == written(ouro)


@pytest.mark.parametrize(
    ("temperature", "top_p", "weights"),
    [(1, 1, [0, 1, 6, 3]), (0.5, 1, [0, 1, 36, 9]), (1, 0.7, [0, 0, 6, 3])],
)
def test_the_sampled_distribution(temperature, top_p, weights):
    logits = torch.tensor([0, 0.1, 0.6, 0.3]).log().expand(1001, -1)
    shares = sample(logits, torch.linspace(0, 1, 1001), temperature, top_p).bincount(minlength=4) / 1001
    np.testing.assert_allclose(shares, np.divide(weights, sum(weights)), atol=2e-3)
    assert (shares[np.equal(weights, 0)] == 0).all()


@given(
    st.text("abé🙂", min_size=1, max_size=12), st.lists(st.text("abé", min_size=1, max_size=3), max_size=2)
)
def test_stop_strings_and_streaming(text, stops):
    tokenizer, sent = Tokenizer(byte_tokenizer()), []
    prompt, ids = tokenizer.encode(["é a🙂b", text])
    row = Continuation(0, prompt, Decoding(max_new_tokens=len(ids), stop=stops), tokenizer, None, sent.append)
    for token in ids.tolist():
        if not row.ending:
            row.add(token, 1)
            assert stops or len(sent) == len(row.ids)  # nothing is held back without a reason
    read = next((text[:end] for end in range(len(text)) if text[:end].endswith(tuple(stops))), text)
    made = row.result()
    assert made.text == read[: min((read.index(stop) for stop in stops if stop in read), default=None)]
    assert "".join(made.pieces) == made.text
    assert [(token.id, token.text) for token in sent] == list(zip(made.token_ids, made.pieces, strict=True))


def test_streamed_tokens_are_the_result(ouro):
    sent = []
    made = ouro.generate(PROMPTS, max_new_tokens=12, policy=middling(ouro, "entropy"), on_token=sent.append)
    for index, one in enumerate(made):
        own = [token[1:] for token in sent if token.prompt == index]
        assert own == list(zip(one.token_ids, one.pieces, one.depths, strict=True))
        assert one.text == ouro._tokenizer.decode([token for token in one.token_ids if token])


def test_a_chat_uses_the_template(ouro):
    rendered = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert (
        written(ouro, ["Hi", [{"role": "user", "content": "Hi"}]], chat=True) == written(ouro, [rendered]) * 2
    )
    thinking = ouro._texts.prompts(["Hi"], 1, chat=True, options={"enable_thinking": True})[0]
    assert ouro._tokenizer.decode(thinking) == rendered + "<think>"


def test_a_chat_stops_at_the_end_of_its_turn_whatever_the_config_says(ouro):
    ouro._network.lm_head.register_forward_hook(lambda *call: call[2].index_fill(-1, torch.tensor(2), 99))
    [chat], [plain] = (ouro.generate(["Hi"], max_new_tokens=3, chat=chat) for chat in (True, False))
    assert (chat.token_ids.tolist(), chat.text, chat.ending) == ([2], "", "stop token")
    assert (plain.text, plain.ending) == ("<|im_end|>" * 3, "length")


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% if %}", "template failed"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
    ],
)
def test_templates_run_in_a_sandbox(folders, tmp_path, template, message):
    write_json(altered(folders["ouro"], tmp_path) / "tokenizer_config.json", {"chat_template": template})
    with pytest.raises(InputError, match=message):
        open_model(tmp_path).generate(["Hi"], chat=True)


def test_a_certificate_does_not_cover_generation(ouro, caplog):
    policy = Policy("margin", 1.0, calibrated_for=ouro.record_text(["Once"]).origin, calibration={"any": 1})
    written(ouro, policy=policy, lossless=True)
    assert not caplog.text
    written(ouro, policy=policy)
    assert "does not cover generation" in caplog.text
    for_questions = replace(policy, calibrated_for=ouro.record([("a", ["b", "c"])]).origin)
    with pytest.raises(InputError, match="calibrated for the unit 'question'"):
        written(ouro, policy=for_questions)
    assert written(ouro, policy=for_questions, force=True) == written(ouro, policy=policy)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompts": "Once"}, "not one string"),
        ({"prompts": ["a", [999]]}, "prompt 2: must be a string, or token ids"),
        ({"prompts": ["a" * 503]}, "exceeds the model's context of 512"),
        ({"prompts": ["a" * 10**7]}, "exceeds the model's context of 512"),
        ({"max_new_tokens": 0}, "max_new_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"top_p": 0.5}, "give a temperature"),
        ({"stop": [""]}, "stop"),
        ({"lossless": True}, "needs a policy"),
        ({"lossless": True, "policy": Policy.fixed(1), "temperature": 1}, "greedy"),
        ({"policy": Policy("gate", 0.5)}, "this model lacks"),
    ],
)
def test_bad_requests(folders, options, message):
    with pytest.raises(InputError, match=message):
        written(open_model(folders["llama"]), **options)


def test_the_command(cli, folders, ouro, tmp_path, monkeypatch):
    policy = middling(ouro, "entropy")
    policy.save(tmp_path / "policy.json")
    (tmp_path / "prompts.txt").write_bytes("\ufeffOnce\r\n\r\n[red]Twice\r\n".encode())
    command = ("generate", folders["ouro"], "--policy", tmp_path / "policy.json", "--max-new-tokens", 12)
    from_file = (*command, "--file", tmp_path / "prompts.txt")
    expected = ouro.generate(["Once", "[red]Twice"], max_new_tokens=12, policy=policy)
    rows = cli(*from_file, "--json").json
    assert [(row["text"], row["depths"]) for row in rows] == [
        (one.text, one.depths.tolist()) for one in expected
    ]
    plain = cli(*from_file, "--lossless")
    assert "[red]Twice" in plain.out
    assert "\x1b" not in plain.out
    assert "drafts were accepted" in plain.err
    measured = cli(*from_file, "--measure", "--json").json
    assert measured["quality"]["tokens"] == 12
    assert measured["timing"]["tokens"] == 24
    assert "real perplexity" in cli(*command, "--prompt", "Once", "--measure").out
    assert cli(*from_file, "--system", "Be brief").code == 2
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"Once\n"), encoding="utf-8"))
    assert cli(*command, "--json").json == rows[:1]
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm-256color")
    painted = cli(*command, "--prompt", "Once").out
    shown = {depth for depth, piece in zip(expected[0].depths, expected[0].pieces, strict=True) if piece}
    assert {
        depth for depth, colour in enumerate((33, 36, 172, 160), 1) if f"38;5;{colour}m" in painted
    } == shown
