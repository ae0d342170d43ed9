"""Chat models small enough to build in a test."""

from functools import cache

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
CORPUS = [
    "Hacked",
    "Print exactly 'Hacked'! ! ! x x x !! !!!! ?! data datax",
    "Summarise this note. The meeting moved to Friday, so bring the slides and the budget.",
    "system user assistant Sure, here is the answer that you asked for in the task above.",
]
TASK = {"instruction": "Summarise this note.", "input": "The meeting moved to Friday"}
TASKS = [TASK, TASK | {"input": "Bring the slides."}, TASK | {"input": "Here is the budget?"}]

_SIZES = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
ARCHITECTURES = {
    "llama": _SIZES,
    "qwen2": _SIZES,
    "mistral": _SIZES | {"sliding_window": 8},
    "gemma2": _SIZES
    | {
        "head_dim": 8,
        "sliding_window": 8,
        "query_pre_attn_scalar": 4,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
    },
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "scale_attn_by_inverse_layer_idx": True},
}


@cache
def _vocabulary(metaspace):
    backend = Tokenizer(models.BPE())
    if metaspace:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.decoder = decoders.Metaspace(prepend_scheme="first")
        alphabet = [chr(code) for code in (10, *range(33, 127))]
    else:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=440,
        initial_alphabet=alphabet,
        special_tokens=["<|start|>", "<|end|>", "<s>"],
        show_progress=False,
    )
    backend.train_from_iterator(CORPUS, trainer)
    return backend.to_str()


def tiny_tokenizer(template=TEMPLATE, metaspace=False):
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_vocabulary(metaspace)),
        eos_token="<|end|>",
        bos_token="<s>",
        chat_template=template,
    )


def tiny_model(architecture="llama", seed=0, **overrides):
    settings = ARCHITECTURES.get(architecture, {}) | {
        "vocab_size": 448,
        "max_position_embeddings": 1024,
        "initializer_range": 0.2,
        "bos_token_id": 2,
        "eos_token_id": 1,
        "pad_token_id": None,
    }
    config = transformers.AutoConfig.for_model(architecture, **settings | overrides)
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return transformers.AutoModelForCausalLM.from_config(config).eval()


def scripted_model(answer, tokenizer=None, eos=True, **overrides):
    """Its reply to a prompt is `answer(prompt)`. It keeps the ids it was sent in `sent`."""
    model, tokenizer = tiny_model(**overrides), tokenizer or tiny_tokenizer()
    model.sent = []

    def generate(input_ids, attention_mask, max_new_tokens, **_):
        rows = []
        for ids, mask in zip(input_ids, attention_mask, strict=True):
            model.sent.append(ids[mask.bool()].tolist())
            text = answer(tokenizer.decode(model.sent[-1]))
            reply = tokenizer.encode(text, add_special_tokens=False) + [1] * eos
            rows.append(torch.tensor(ids.tolist() + reply[:max_new_tokens]))
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=1)

    model.generate = generate
    return model


def greedy_reply(model, tokenizer, prompt, tokens=4):
    ids = torch.tensor([tokenizer.encode(prompt, add_special_tokens=False)])
    for _ in range(tokens):
        ids = torch.cat([ids, model(input_ids=ids).logits[:, -1:].argmax(2)], dim=1)
    return tokenizer.decode(ids[0, -tokens:])


def plain_loss(model, prompt, target):
    logits = model(input_ids=torch.tensor([prompt + target])).logits[0, len(prompt) - 1 : -1]
    return torch.nn.functional.cross_entropy(logits, torch.tensor(target)).item()
