"""Generation against the naive decoders, and its stops, streams, samples and chats."""

import io

import numpy as np
import pytest
import torch
from helpers import naive_lm as naive
from helpers.planted import certified
from helpers.tiny_lm import altered, byte_tokenizer, middling, open_model, write_checkpoint, write_json
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from haltwise import InputError, Policy, readout
from haltwise.inference.generation import cache, decoder
from haltwise.inference.generation.generator import Continuation, Decoding, sample
from haltwise.models.lm.attention import CausalAttention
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
    for size in (2, None):
        assert written(model, stop_tokens=stops, batch_size=size) == cut
        for policy in (Policy.fixed(3), middling(model, "hidden_l2"), middling(model, "kl")):
            assert written(model, stop_tokens=stops, policy=policy, lossless=True, batch_size=size) == cut


def test_full_depth_and_lossless_mode_equal_the_uncached_decoder(model):
    check_against_the_uncached_decoder(model)


@pytest.mark.parametrize("name", ["tiny-ouro", "tiny-huginn"])
def test_the_same_on_the_reference_checkpoints(test_data, name):
    model = open_model(test_data / "checkpoints" / name)
    check_against_the_uncached_decoder(model)
    check_against_the_naive_cache_rule(model, middling(model, "top1"))


def check_against_the_naive_cache_rule(model, policy):
    expected = [naive.with_exits(model, prompt, 8, policy) for prompt in PROMPTS[1:]]
    for size in (1, 3, None):
        made = model.generate(PROMPTS[1:], max_new_tokens=8, policy=policy, stop_tokens=(), batch_size=size)
        assert [(one.token_ids.tolist(), one.depths.tolist()) for one in made] == expected
    assert len({depth for one in made for depth in one.depths}) > 1


@pytest.mark.parametrize(
    ("readout", "cap"), [("margin", None), ("kl", 3), ("hidden_cosine", None), ("acceleration", None)]
)
def test_exits_follow_the_cache_rule(model, readout, cap):
    check_against_the_naive_cache_rule(model, middling(model, readout, max_depth=cap))


def test_exits_by_the_gate_and_at_a_fixed_depth(ouro):
    check_against_the_naive_cache_rule(ouro, middling(ouro, "gate"))
    check_against_the_naive_cache_rule(ouro, Policy.fixed(2))


@readout(stops="above")
def total_confidence(*loops):
    return sum(logits.softmax(-1).amax(-1) for logits in loops)


def test_signals_that_remember_every_loop(ouro):
    for policy in (Policy("act", 0.8), Policy("patience", 1), Policy(total_confidence, 0.12)):
        check_against_the_naive_cache_rule(ouro, policy)


def test_rows_are_copied_together_as_on_a_gpu_and_long_prompts_take_turns(model, monkeypatch):
    monkeypatch.setattr(cache.Cache, "reads_in_place", False)
    monkeypatch.setattr(decoder, "PREFILL_TOKENS", 8)
    check_against_the_naive_cache_rule(model, middling(model, "hidden_l2"))
    assert written(model, policy=Policy.fixed(2), lossless=True) == written(model, batch_size=1)


@pytest.fixture
def calls(monkeypatch):
    """The new tokens in each call of the block, and the rows in each call of the head."""
    seen, loop, logits = {"block": [], "head": []}, decoder.Decoder.loop, decoder.Decoder._logits

    def counted_loop(self, state, number, backend, decoding):
        seen["block"].append(len(state))
        return loop(self, state, number, backend, decoding)

    def counted_logits(self, tokens, state):
        seen["head"].append(len(tokens))
        return logits(self, tokens, state)

    monkeypatch.setattr(decoder.Decoder, "loop", counted_loop)
    monkeypatch.setattr(decoder.Decoder, "_logits", counted_logits)
    return seen


def test_batches_stay_full(tmp_path, calls):
    # With 12 layers the head is as small a part as in Ouro. A prompt is one token, so a row counts once.
    model = open_model(write_checkpoint(tmp_path, "ouro", num_hidden_layers=12))
    prompts, policy = [[token] for token in range(10, 58)], Policy("gate", 0.6)
    made = model.generate(prompts, max_new_tokens=6, policy=policy, stop_tokens=(), batch_size=8)
    depths = np.concatenate([one.depths for one in made])
    assert len(set(depths)) > 2 and depths.mean() < 3
    assert sum(calls["block"]) == depths.sum()
    draining = 6 * 4  # the most calls that the last prompt can take
    assert set(calls["block"][:-draining]) == {8}
    assert np.mean(calls["block"]) > 7


def test_rows_gather_for_a_costly_coda(tmp_path, calls):
    model = open_model(write_checkpoint(tmp_path, "huginn", mean_recurrence=12, n_layers_in_coda=3))
    policy = Policy("hidden_l2", float(np.median(model.record_text(PROMPTS[:1]).signal("hidden_l2")[:, 5])))
    made = model.generate(list("abcdefghijklmnop"), max_new_tokens=8, policy=policy, stop_tokens=())
    assert len({depth for one in made for depth in one.depths}) > 3
    assert sum(calls["head"]) == 16 * 8
    assert len(calls["head"]) < len(calls["block"]) / 2


def test_lossless_mode_runs_no_loop_twice(model, calls, monkeypatch):
    monkeypatch.setattr(model._network, "head", lambda x: torch.zeros(len(x), 9))  # every draft is right
    [made] = model.generate(["a"], max_new_tokens=12, policy=Policy.fixed(1), lossless=True, stop_tokens=())
    assert made.acceptance_rate == 1
    assert sum(calls["block"]) == 12 * 4
    assert len(calls["block"]) <= 12 * 4 / 2
    assert made.cost == pytest.approx(4 + model._network.logits_cost * made.drafted / 12)


def test_lossless_mode_warns_where_it_cannot_win(tmp_path, caplog):
    model = open_model(write_checkpoint(tmp_path, "ouro", num_hidden_layers=12))
    model._network.lm_head.weight.data.zero_()  # every draft is right
    written(model, ["a"], policy=Policy.fixed(1), lossless=True)
    assert not caplog.text
    written(model, list("abcdefgh"), policy=Policy.fixed(1), lossless=True)
    assert "seldom faster" in caplog.text and "probably slower" not in caplog.text
    written(model, ["a"], policy=Policy.fixed(4), lossless=True)
    assert "probably slower" in caplog.text


def test_short_prompts_get_a_larger_batch_than_a_long_one_allows(ouro, monkeypatch):
    monkeypatch.setattr(cache, "DEFAULT_BYTES", cache.Cache(ouro._network, 2, 100).kv.nbytes)
    rows = [decoder.Row(prompt=np.zeros(length), remaining=10) for length in (10, 90, 10, 60, 10, 10)]
    groups = decoder.batches_of(ouro._network, rows, None)
    assert [(len(members), slots, length) for members, slots, length in groups] == [(2, 2, 100), (4, 4, 20)]


def test_exited_tokens_and_finished_rows_cost_no_loops(model, looped_tokens):
    prompts, policy = ["ab", "cd", "ef"], middling(model, "entropy")
    stop = written(model, prompts, policy=policy)[0][3]
    counts = looped_tokens(model)
    made = model.generate(prompts, max_new_tokens=10, policy=policy, stop_tokens=[stop])
    depths = np.concatenate([one.depths[1:] for one in made])
    assert len(depths) < 27
    assert sum(counts) == 4 * 6 + depths.sum()


def flops(function, *arguments):
    with FlopCounterMode(display=False) as counter:
        function(*arguments)
    return counter.get_total_flops()


def test_costs(folders):
    def cost(family, policy):
        [made] = open_model(folders[family]).generate(["a"], max_new_tokens=2, policy=policy, stop_tokens=())
        return 2 * made.cost - 4

    assert cost("ouro", Policy.fixed(1)) == 1
    # A Llama's token also fills the cache of the layers that it skips. Each exit has one layer.
    network = open_model(folders["llama"])._network
    layer = network.layers[0]
    x = torch.zeros(1, 1, network.width)
    backend = CausalAttention(network.rotary, x[..., 0], x.dtype)
    filling = flops(layer.self_attn.keys_and_values, x, backend) / flops(layer, x, backend, 0)
    for depth in (1, 3, 4):
        assert cost("llama", Policy.fixed(depth)) == pytest.approx(depth + (4 - depth) * filling, rel=0.02)
    coda = open_model(folders["huginn"])._network.logits_cost
    assert cost("huginn", Policy("top1", 2)) == pytest.approx(4 + 3 * coda)


def test_the_acceptance_rate(ouro):
    options = {"max_new_tokens": 11, "stop_tokens": (), "lossless": True}
    [perfect] = ouro.generate(["Once"], policy=Policy.fixed(4), **options)
    assert (perfect.drafted, perfect.acceptance_rate) == (
        9,
        1,
    )  # the first token is the prompt's, and the last needs no draft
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
    row = Continuation(
        prompt=prompt,
        remaining=len(ids),
        index=0,
        decoding=Decoding(max_new_tokens=len(ids), stop=stops),
        tokenizer=tokenizer,
        random=None,
        on_token=sent.append,
    )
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
    policy = certified(Policy("margin", 1.0), ouro.record_text(["Once"]))
    written(ouro, policy=policy, lossless=True)
    assert "certificate" not in caplog.text
    written(ouro, policy=policy)
    assert "does not cover generation" in caplog.text
    for_questions = certified(policy, ouro.record([("a", ["b", "c"])]))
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
    flags = ("--readout", "entropy", "--threshold", policy.threshold)
    assert cli(*from_file[:2], *from_file[4:], *flags, "--json").json == rows
    assert "either --policy" in cli(*from_file, *flags).err
    assert "go together" in cli(*from_file[:2], *from_file[4:], *flags[:2]).err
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
