"""The transformers engine, on tiny random models with each kind of cache."""

import copy
import random

import pytest

from aidemo.chat import ChatSession, Handler, NonFiniteLogitsError, ask_many
from tests.chat.tiny import TEMPLATE

SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 16}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}
GREEDY = {"temperature": 0, "repeat_penalty": 1, "max_tokens": 4}
KINDS = {
    "llama": {**SIZES, **HEADS},
    "mistral": {**SIZES, **HEADS, "sliding_window": 8},
    "lfm2": {**SIZES, **HEADS, "layer_types": ["conv", "full_attention"]},
    "jamba": {**SIZES, **HEADS, "attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1},
    "bamba": {
        **SIZES,
        **HEADS,
        "attn_layer_indices": [1],
        "mamba_n_heads": 4,
        "mamba_chunk_size": 8,
    },
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2},
}


@pytest.fixture(scope="module")
def make(small_folder):
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(small_folder)

    def make(kind):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(
            kind, vocab_size=len(tokenizer), initializer_range=0.3, **KINDS[kind]
        )
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        return transformers.pipeline("text-generation", model=model, tokenizer=tokenizer)

    return make


def generated(pipe, messages):
    inputs = pipe.tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    ).to(pipe.model.device)
    tokens = pipe.model.generate(**inputs, max_new_tokens=4, do_sample=False)
    return pipe.tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :]).lstrip()


@pytest.mark.parametrize("kind", KINDS)
def test_replies_match_generate_after_any_edits(make, kind):
    pipe, rng = make(kind), random.Random(0)
    chats = [ChatSession(pipe, f"Number {n}.", handler=Handler(), **GREEDY) for n in range(2)]
    for _ in range(16):
        chat = rng.choice(chats)
        if rng.random() < 0.3:
            chat.undo()
        if rng.random() < 0.3:
            rng.choice(chat.messages)["content"] += " edited"
        text = chat.ask(f"Question {rng.random():.2}").text
        assert text == generated(pipe, chat.messages[:-1]).rstrip("\ufffd")


@pytest.mark.parametrize("kind", KINDS)
def test_padding_does_not_change_a_reply(make, kind):
    pipe, prompts = make(kind), ["Hi", "A much longer question than that", "Why not?"]
    alone = [ChatSession(pipe, handler=Handler(), **GREEDY).ask(p).text for p in prompts]
    stop = alone[1][:2]  # so that one row leaves the batch early
    replies = ask_many(pipe, prompts, stop=stop, **GREEDY)
    assert [reply.text for reply in replies] == [text.partition(stop)[0] for text in alone]


def test_non_finite_logits_are_an_error(make):
    pipe = make("llama")
    pipe.model.model.norm.weight.data[0] = float("nan")
    with pytest.raises(NonFiniteLogitsError):
        ChatSession(pipe).ask("Hi")


@pytest.mark.parametrize("kind", ["lfm2", "mamba", "jamba"])
def test_a_model_that_cannot_be_cut_back_reads_only_the_last_exchange(make, kind):
    pipe = make(kind)
    pipe.tokenizer = copy.copy(pipe.tokenizer)
    pipe.tokenizer.chat_template = TEMPLATE + "{% if add_generation_prompt %} So,{% endif %}"
    chat = ChatSession(pipe, handler=Handler(), **GREEDY)
    for number in range(6):
        reply = chat.ask(f"Question {number}")
        assert reply.text == generated(pipe, chat.messages[:-1]).rstrip("\ufffd")
    assert reply.prompt_tokens - reply.cached_tokens < reply.prompt_tokens / 3


@pytest.mark.parametrize("kind", KINDS)
def test_a_schema_gives_the_same_alone_and_in_a_batch(make, kind):
    choice = {"enum": ["a", "a much longer value", "be"]}
    fields = dict.fromkeys(["first one", "second one"], choice)
    options = GREEDY | {"schema": {"properties": fields, "required": [*fields]}, "max_tokens": 40}
    options["schema"]["type"] = "object"
    pipe, prompts = make(kind), ["Hi", "A much longer question than that", "Why not?", "1 2 3"]
    alone = [ChatSession(pipe, handler=Handler(), **options).ask(p).data for p in prompts]
    assert [reply.data for reply in ask_many(pipe, prompts, **options)] == alone
    assert all(list(data) == [*fields] for data in alone)
