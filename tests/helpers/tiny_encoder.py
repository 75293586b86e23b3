"""Tiny random encoders that transformers saves, and a table of texts that they can learn."""

import csv
import random

import tokenizers
import torch
import transformers

SPECIAL = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]"]  # RoBERTa's padding id is 1
TOPICS = {"fruit": ["apple", "pear", "plum"], "pet": ["cat", "dog", "fish"], "tool": ["saw", "axe", "drill"]}
FILLERS = ["the", "a", "my", "old", "big", "red", "is", "here", "very", "not"]
WORDS = [*SPECIAL, *FILLERS, *(word for words in TOPICS.values() for word in words)]
CLASSES = ("no", "maybe", "yes")

# Settings with which a random ALBERT learns the topics, and a gate.
LEARN = {"train.steps": 80, "train.lr": 0.01, "train.head_lr": 0.02, "analysis.fit_gates": False}
LEARN |= {"objective.kind": "detached", "task.token_dropout": 0, "model.loops": 4}
LEARN_FLAGS = [f"--set={key}={str(value).lower()}" for key, value in LEARN.items()]

_SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 4, "num_attention_heads": 2}
CONFIGS = {
    "albert": ("albert", _SIZES | {"embedding_size": 8}),
    "albert-groups": ("albert", _SIZES | {"embedding_size": 8, "num_hidden_groups": 3, "inner_group_num": 2}),
    "bert": ("bert", _SIZES),
    "roberta": ("roberta", _SIZES | {"type_vocab_size": 1, "layer_norm_eps": 1e-2}),
    "distilbert": ("distilbert", {"dim": 16, "hidden_dim": 24, "n_layers": 4, "n_heads": 2}),
    "xlm-roberta": ("xlm-roberta", _SIZES | {"type_vocab_size": 1}),
}
_DEBERTA = {"relative_attention": True, "position_buckets": 8, "pos_att_type": ["p2c", "c2p"]}
_DEBERTA |= {"norm_rel_ebd": "layer_norm", "share_att_key": True, "position_biased_input": False}
_DEBERTA |= _SIZES | {"pooler_hidden_size": 16, "pad_token_id": 1}
_TOKENS = {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2, "cls_token_id": 0, "sep_token_id": 2}
# Those that transformers runs.
WRAPPED = {
    "mpnet": ("mpnet", _SIZES),
    "modernbert": ("modernbert", _SIZES | _TOKENS | {"local_attention": 4, "classifier_pooling": "mean"}),
    "deberta-v2": ("deberta-v2", _DEBERTA | {"conv_kernel_size": 3, "conv_act": "gelu"}),
    "deberta-v3": ("deberta-v2", _DEBERTA),
    "electra": ("electra", _SIZES | {"embedding_size": 8, "pad_token_id": 1}),
}


def write_encoder(folder, family="bert", head="AutoModelForSequenceClassification", spread=0.3, **changes):
    """Returns transformers' model. Its large weights and random biases make every part matter."""
    kind, sizes = (CONFIGS | WRAPPED)[family]
    names = {"id2label": dict(enumerate(CLASSES))} if "Sequence" in head else {}
    sizes = sizes | {"vocab_size": len(WORDS), "max_position_embeddings": 64, "initializer_range": spread}
    torch.manual_seed(0)
    model = getattr(transformers, head).from_config(
        transformers.AutoConfig.for_model(kind, **sizes | names | changes)
    )
    for vector in (each for each in model.parameters() if each.ndim == 1):
        vector.data += spread / 3 * torch.randn_like(vector)
    model.save_pretrained(folder)
    backend = tokenizers.implementations.BertWordPieceTokenizer({word: n for n, word in enumerate(WORDS)})
    backend.enable_padding(length=50, pad_id=1)  # as some released files do
    backend.enable_truncation(7)
    backend.save(str(folder / "tokenizer.json"))
    return model.eval()


def ids_of(text):
    """A text or a pair as transformers takes it, tokenised by hand."""
    first, *second = (
        [WORDS.index(word) for word in part.split()] + [2]
        for part in ([text] if isinstance(text, str) else text)
    )
    second = second[0] if second else []
    return torch.tensor([[0, *first, *second]]), torch.tensor([[0] * (1 + len(first)) + [1] * len(second)])


@torch.no_grad()
def oracle(model, text):
    ids, types = ids_of(text)
    has_types = getattr(model.config, "type_vocab_size", 0) > 1
    return model(ids, **{"token_type_ids": types} if has_types else {}, output_hidden_states=True)


def drawn(count, seed=0, longest=8):
    """Different texts, each with one word that gives its topic away."""
    generator, rows = random.Random(seed), {}
    while len(rows) < count:
        topic, words = (
            generator.choice(list(TOPICS)),
            generator.choices(FILLERS, k=generator.randint(1, longest)),
        )
        words.insert(generator.randint(0, len(words)), generator.choice(TOPICS[topic]))
        rows[" ".join(words)] = topic
    return list(rows.items())


def write_table(path, rows, header=("text", "label")):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path
