"""Dory against transformers, on texts that are longer than its sliding window."""

import json
import re

import numpy as np
import pytest
import torch
from helpers.tiny_lm import CONFIGS, all_logits, altered, byte_tokenizer, open_model, write_checkpoint

import haltwise as hw

IDS = torch.randint(3, 250, (24,), generator=torch.Generator().manual_seed(0))


def theirs(folder, **options):
    from transformers import DoryForCausalLM

    return DoryForCausalLM.from_pretrained(folder, dtype=torch.float32, **options).requires_grad_(False)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tie_word_embeddings": True, "layer_types": None, "n_input_layers": 0},
        {
            "rope_parameters": {
                "full_attention": {"rope_type": "default", "rope_theta": 30.0},
                "sliding_attention": {"rope_type": "default", "rope_theta": 5.0},
            }
        },
    ],
)
def test_logits_scores_and_text_at_every_number_of_loops(tmp_path, options):
    model = open_model(write_checkpoint(tmp_path, "dory", **options))
    logits, scores = all_logits(model._network, IDS), model.score("Once upon a time", ["!", "?"])
    prompt, marks = (torch.from_numpy(ids) for ids in model._tokenizer.encode(["Once upon a time", "!?"]))
    for loops in range(1, 5):
        oracle = theirs(tmp_path, n_recurrent_loops=loops)
        torch.testing.assert_close(logits[loops - 1], oracle(IDS[None]).logits[0], atol=2e-5, rtol=0)
        expected = oracle(prompt[None]).logits[0, -1].log_softmax(-1)[marks]
        np.testing.assert_allclose(scores[loops - 1], expected, atol=2e-5)
        text = oracle.generate(IDS[None, :3], max_new_tokens=12, min_new_tokens=12, do_sample=False)
        [made] = open_model(tmp_path, loops=loops).generate([IDS[:3]], max_new_tokens=12, stop_tokens=())
        assert made.token_ids.tolist() == text[0, 3:].tolist()


def test_the_layouts_that_transformers_saves_and_that_was_released(folders, tmp_path):
    expected = all_logits(open_model(folders["dory"])._network, IDS)
    theirs(folders["dory"]).save_pretrained(saved := tmp_path / "saved")
    byte_tokenizer().save(str(saved / "tokenizer.json"))
    assert "mlp" in json.loads((saved / "config.json").read_text(encoding="utf-8"))["layer_types"]

    def as_blocks(tensors):
        parts = {
            "self_attn": (0, "mixer"),
            "lambda_1": (0, "attn_alpha"),
            "mlp": (1, "mixer"),
            "lambda_2": (1, "mlp_alpha"),
        }

        def block(found):
            return f"layers.{2 * int(found[1]) + parts[found[2]][0]}.{parts[found[2]][1]}"

        for name in list(tensors):
            renamed = name.replace("self_attn.gate_proj", "self_attn.g_proj").replace(
                "embed_tokens", "embeddings"
            )
            tensors[re.sub(r"layers\.(\d+)\.(\w+)", block, renamed.replace("model.", "backbone."))] = (
                tensors.pop(name)
            )

    released = altered(saved, tmp_path / "released", weights=as_blocks)
    torch.testing.assert_close(theirs(released)(IDS[None]).logits[0], expected[-1], atol=2e-5, rtol=0)
    for folder in (saved, released):
        assert all_logits(open_model(folder)._network, IDS).equal(expected)


def test_up_to_four_loops_need_no_warning(tmp_path, caplog):
    folder = write_checkpoint(tmp_path, "dory", n_recurrent_loops=2)
    assert (hw.load(folder).loops, hw.load(folder, loops=4).loops, caplog.text) == (2, 4, "")
    hw.load(folder, loops=5)
    assert "trained with 4 loops" in caplog.text


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (
            {"recurrent_kv_cache_mode": "last_loop"},
            "recurrent_kv_cache_mode = 'last_loop' is not implemented",
        ),
        ({"n_recurrent_layers": 3}, "must add up"),
        ({"layer_types": CONFIGS["dory"]["layer_types"][1:]}, "an entry for each"),
        ({"rope_parameters": {"full_attention": {"rope_type": "yarn", "rope_theta": 1e4}}}, "yarn"),
    ],
)
def test_options_that_are_refused(folders, tmp_path, config, message):
    with pytest.raises(hw.InputError, match=message):
        open_model(altered(folders["dory"], tmp_path, config=config))
