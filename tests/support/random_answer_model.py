"""A tiny model that samples correct or incorrect code at random, and training data for it."""

import torch
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from si2ca.core.text.code_blocks import format_code_block
from support.json_lines import write_rows

CORRECT_REPLY, INCORRECT_REPLY = (
    format_code_block("def f(x):\n    return x"),
    format_code_block("def f(x):\n    return 0"),
)

_TEMPLATE = (
    "{% for m in messages %}{{ m.content }}{{ '<end>' if m.role == 'assistant' else '<go>' }}"
    "{% endfor %}"
)


def make_word_tokenizer(words=()):
    """Return a tokenizer in which any text between `words` and special tokens is one token."""
    vocabulary = {word: token_id for token_id, word in enumerate(["?", "<go>", "<end>"])}
    backend_tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="?"))
    backend_tokenizer.add_special_tokens(["<go>", "<end>"])
    backend_tokenizer.add_tokens(list(words))
    return PreTrainedTokenizerFast(
        tokenizer_object=backend_tokenizer, eos_token="<end>", chat_template=_TEMPLATE
    )


def save_random_answer_model(
    directory, replies=(CORRECT_REPLY, INCORRECT_REPLY, "No."), tokenizer=None
):
    """Save a model that samples one of `replies` as a single token, and then the stop token.

    All replies start with equal probability, so that random sampling earns some reward.
    """
    tokenizer = tokenizer or make_word_tokenizer()
    tokenizer.add_tokens(list(replies))
    reply_ids = tokenizer.convert_tokens_to_ids(list(replies))
    config = AutoConfig.for_model(
        "llama",
        vocab_size=len(tokenizer),
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=4096,
        initializer_range=0.1,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config).requires_grad_(False)
    embeddings, head = model.model.embed_tokens.weight, model.lm_head.weight
    # The head's random weights read only dimensions that are zero before training.
    embeddings[:, 16:] = head[:, :16] = 0
    model.model.layers[0].self_attn.o_proj.weight.zero_()
    model.model.layers[0].mlp.down_proj.weight.zero_()
    head.mul_(4)
    # Dimension 0 marks a reply and predicts the stop token. Dimension 1 predicts a reply.
    embeddings[:, :2] = torch.tensor([0, 0.3])
    embeddings[reply_ids, :2] = torch.tensor([0.3, 0])
    head[tokenizer.eos_token_id, 0] = head[reply_ids, 1] = 6
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return str(directory)


def write_identity_tasks(path, numbers):
    """Write tasks that all ask for the identity function, and return the task source spec."""
    rows = (
        {
            "task_id": f"same-{number}",
            "instruction": f"Write f, number {number}, which returns its argument.",
            "tests": [f"assert f({number + 1}) == {number + 1}", "assert f(0) == 0"],
        }
        for number in numbers
    )
    return f"mbpp:{write_rows(path, rows)}"


def make_chat_row(task_id, question, answer):
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return {"messages": messages, "tools": [], "metadata": {"task_id": task_id}}
