"""Tokenizers, chat templates and checkpoints' variants, with transformers as the oracle."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tokenizers
import torch
from helpers.tiny_lm import SPECIAL, altered, byte_tokenizer, open_model, write_json
from transformers import AutoTokenizer

from haltwise import InputError
from haltwise.inference.generation.generator import Continuation, Decoding
from haltwise.models.lm.checkpoint import read_checkpoint, save_lenses
from haltwise.models.lm.tokenizer import Tokenizer

CHAT = [{"role": "user", "content": "Hé?"}, {"role": "assistant", "content": "First:\n"}]
EACH = "{% for m in messages %}<{{ m.role }}>BODY{{ eos_token }}{% endfor %}"
TEMPLATES = {
    "generation tag": EACH.replace("BODY", "{% generation %}{{ m.content }}{% endgeneration %}"),
    "trimmed": EACH.replace("BODY", "{{ m.content | trim }}"),
    "no tools": "{{ tools is none }} {{ documents is none }}" + EACH.replace("BODY", "{{ m.content }}"),
    "special tokens": "{{ pad_token }}{{ bos_token }}|{{ unk_token }}"
    + EACH.replace("BODY", "{{ m.content }}"),
    "json": "{{ messages[0] | tojson(indent=1) }}" + EACH.replace("BODY", "{{ m.content }}"),
}


def both(folder, **settings):
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    names = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": SPECIAL[2], "pad_token": SPECIAL[0]}
    write_json(folder / "tokenizer_config.json", names | settings)
    return Tokenizer.load(folder), AutoTokenizer.from_pretrained(folder)


def assert_same_prompts(ours, theirs, **options):
    for more in ({"add_generation_prompt": True}, {"continue_final_message": True}):
        expected = theirs.apply_chat_template(CHAT, tokenize=False, **options, **more)
        assert ours.render_chat(CHAT, options | more) == expected


@pytest.mark.parametrize("template", TEMPLATES.values(), ids=TEMPLATES)
def test_a_template_renders_as_in_transformers(tmp_path, template):
    assert_same_prompts(*both(tmp_path, chat_template=template))


def test_a_chat_with_tools_takes_the_template_for_them(tmp_path):
    named = {"default": TEMPLATES["trimmed"], "tool_use": "{{ tools | tojson }}" + TEMPLATES["trimmed"]}
    pair = both(tmp_path, chat_template=[{"name": name, "template": text} for name, text in named.items()])
    assert_same_prompts(*pair)
    assert_same_prompts(*pair, tools=[{"type": "function", "function": {"name": "add"}}])


def test_huginns_released_template(tmp_path, test_data):
    released = json.loads((test_data / "checkpoints/released/huginn-0125/tokenizer_config.json").read_bytes())
    assert_same_prompts(*both(tmp_path, chat_template=released["chat_template"], bos_token=SPECIAL[1]))


def test_an_option_that_the_template_never_reads_warns(ouro, caplog):
    ouro.generate(["Hi"], chat=True, chat_options={"enable_thinking": True}, max_new_tokens=1)
    assert not caplog.text
    ouro.generate(["Hi"], chat=True, chat_options={"reasoning": True}, max_new_tokens=1)
    assert "no option reasoning" in caplog.text


def test_tokens_that_a_tokenizer_appends_never_come_between_a_prompt_and_its_choice(folders, tmp_path):
    def scores(template):
        folder, backend = shutil.copytree(folders["llama"], tmp_path / str(len(template))), byte_tokenizer()
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            template, special_tokens=[(name, number) for number, name in enumerate(SPECIAL)]
        )
        backend.save(str(folder / "tokenizer.json"))
        return open_model(folder).score("Two and", [" two", " three"])

    np.testing.assert_array_equal(
        scores(f"{SPECIAL[1]} $A {SPECIAL[2]} {SPECIAL[0]}"), scores(f"{SPECIAL[1]} $A")
    )


@pytest.mark.parametrize("prompt", ["a", "é", "世界", "a🌊", "🌊é世"])
def test_byte_fallback_decodes_as_the_whole_text_does_wherever_the_prompt_ends(prompt):
    names = {f"<0x{byte:02X}>": byte for byte in range(256)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(names, [], byte_fallback=True))
    backend.decoder = tokenizers.decoders.ByteFallback()
    given = {"index": 0, "tokenizer": Tokenizer(backend), "random": None, "on_token": None}
    decoding = Decoding(max_new_tokens=20, stop=("\n",))
    row = Continuation(prompt=np.array([*prompt.encode()]), remaining=20, decoding=decoding, **given)
    for byte in "海é!\n".encode():
        row.add(byte, 1)
    assert (row.result().text, row.ending) == ("海é!", "stop string")


def head_holds_the_tied_weights(tensors):
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")


def saved_without_a_head(tensors):
    tensors.update({name.removeprefix("model."): tensors.pop(name) for name in list(tensors)})


@pytest.mark.parametrize("rename", [head_holds_the_tied_weights, saved_without_a_head])
def test_other_names_for_the_same_weights(folders, tmp_path, rename):
    models = open_model(folders["llama"]), open_model(altered(folders["llama"], tmp_path, weights=rename))
    torch.testing.assert_close(*(model.score("Two and", [" two"]) for model in models))


def test_options_that_would_change_the_output_are_not_ignored(folders, tmp_path, caplog):
    rope = {"rope_parameters": {"rope_type": "default"}, "rope_scaling": {"rope_type": "linear", "factor": 2}}
    with pytest.raises(InputError, match="rope_scaling and rope_parameters disagree"):
        open_model(altered(folders["llama"], tmp_path, config=rope))
    with pytest.raises(InputError, match="output_multiplier"):
        open_model(altered(folders["llama"], tmp_path, config={"output_multiplier": 0.5}))
    write_json(tmp_path / "generation_config.json", {"repetition_penalty": 1.3, "num_beams": 1})
    open_model(altered(folders["llama"], tmp_path)).generate(["Hi"], max_new_tokens=1)
    assert "sets repetition_penalty" in caplog.text and "num_beams" not in caplog.text


def test_a_token_beyond_the_embeddings_is_refused_only_where_it_occurs(folders, tmp_path):
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "<pad>"}
    write_json(altered(folders["llama"], tmp_path) / "tokenizer_config.json", settings)
    model = open_model(tmp_path)
    np.testing.assert_array_equal(model.score("a", [" b"]), open_model(folders["llama"]).score("a", [" b"]))
    with pytest.raises(InputError, match=r"'<pad>'.*no embedding"):
        model.score("a <pad>", [" b"])
    with pytest.raises(InputError, match="belongs to another model"):
        open_model(altered(folders["llama"], tmp_path, config={"vocab_size": 100}))


def test_a_vocabulary_with_merges_is_read_as_transformers_reads_it(folders, tmp_path):
    (altered(folders["ouro"], tmp_path) / "tokenizer.json").unlink()
    write_json(tmp_path / "vocab.json", byte_tokenizer().get_vocab() | {"ab": 259})
    write_json(tmp_path / "tokenizer_config.json", {"tokenizer_class": "GPT2Tokenizer"})
    with pytest.raises(InputError, match=r"merges|transformers cannot open"):
        Tokenizer.load(tmp_path)
    (tmp_path / "merges.txt").write_text("#version: 0.2\na b\n", encoding="utf-8")
    wanted = AutoTokenizer.from_pretrained(tmp_path, trust_remote_code=False)("cab é")["input_ids"]
    assert Tokenizer.load(tmp_path).encode(["cab é"])[0].tolist() == wanted
    assert 259 in wanted


def test_a_saved_model_keeps_what_transformers_applied_and_does_not_import_it(folders, tmp_path):
    source = altered(folders["llama"], tmp_path / "source")
    (source / "chat_template.jinja").write_text(TEMPLATES["special tokens"], encoding="utf-8")
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates/tool_use.jinja").write_text(TEMPLATES["json"], encoding="utf-8")
    ours, theirs = both(source, unk_token="<unknown>")
    network = read_checkpoint(source, device=torch.device("cpu"), dtype=torch.float32).network
    saved = tmp_path / "saved"
    save_lenses(network.new_lenses(), network.exits, source, saved)
    assert Tokenizer.load(saved).backend.to_str() == ours.backend.to_str()
    assert Tokenizer.load(saved).eos == ours.eos
    for reference in (theirs, AutoTokenizer.from_pretrained(saved)):
        assert_same_prompts(Tokenizer.load(saved), reference)
        assert_same_prompts(Tokenizer.load(saved), reference, tools=[{"type": "function"}])
    script = (
        "import sys, haltwise; haltwise.load('.').score('a', [' b']); exit('transformers' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=saved, check=True)


@pytest.mark.parametrize("option", ["tokenize", "chat_template"])
def test_transformers_own_arguments_are_not_chat_options(tmp_path, option):
    ours, _ = both(tmp_path, chat_template=TEMPLATES["trimmed"])
    with pytest.raises(InputError, match=f"{option} is not an option"):
        ours.render_chat(CHAT, {option: True})
