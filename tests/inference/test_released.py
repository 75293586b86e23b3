"""Real weights, from the hub."""

import pytest
import torch

import haltwise as hw

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.slow
def test_smollm2_chats_as_it_does_in_transformers():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    prompts = [
        "What is the capital of France?",
        "Say hello in Chinese, and then tell me a story about a fox.",
    ]
    model, tokenizer = hw.load(NAME, device="cpu"), AutoTokenizer.from_pretrained(NAME)
    theirs = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    made = model.generate(prompts, max_new_tokens=12, chat=True)
    lossless = model.generate(prompts, max_new_tokens=12, chat=True, policy=hw.Policy.fixed(5), lossless=True)
    for prompt, ours, verified in zip(prompts, made, lossless, strict=True):
        chat = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
        expected = theirs.generate(**inputs, max_new_tokens=12, do_sample=False)[
            0, inputs["input_ids"].shape[1] :
        ]
        assert ours.token_ids.tolist() == verified.token_ids.tolist() == expected.tolist()
        assert ours.text == tokenizer.decode(expected, skip_special_tokens=True)
    assert [one.ending for one in made] == ["stop token", "length"]
