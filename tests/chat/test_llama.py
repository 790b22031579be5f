"""The llama.cpp engine: whatever it saves or guesses, the model sees the same."""

import random
import shutil
import subprocess
import sys
from pathlib import Path

import llama_cpp
import numpy as np
import pytest

import aidemo.chat
from aidemo.chat import ChatSession, Handler, NonFiniteLogitsError, ask_many, shelf
from aidemo.chat.engines.llama.loop import Loop
from aidemo.chat.engines.llama.sampler import Sampler
from aidemo.chat.engines.local import Job
from aidemo.hub.llama_source import llama_source
from tests.chat.tiny import load_tiny, write_tiny


def session(llm, **options):
    return ChatSession(llm, **{"handler": Handler(), "max_tokens": 6, "seed": 0, **options})


def logits_of(llm, ctx, row):
    return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(ctx, row), (llm.n_vocab(),)).copy()


@pytest.fixture
def tiny(tmp_path):
    return load_tiny(write_tiny(tmp_path / "tiny.gguf"))


@pytest.fixture
def steps(monkeypatch):
    """How many slots each step of the decoding loop had."""
    step, sizes = Loop.step, []
    monkeypatch.setattr(Loop, "step", lambda *a: (sizes.append(len(a[1])), step(*a)))
    return sizes


@pytest.mark.parametrize("kind", ["llama", "gemma2", "mamba", "lfm2"])
def test_logits_match_a_fresh_evaluation_after_any_operations(kind, tmp_path, monkeypatch):
    path = write_tiny(tmp_path / "tiny.gguf", kind)
    llm, fresh = load_tiny(path, n_batch=64, swa_full=False), load_tiny(path)
    sample, add, seen, samples = Sampler.sample, Job.add, [], []
    monkeypatch.setattr(
        Sampler, "sample", lambda *a: (seen.append(logits_of(llm, *a[1:])), sample(*a))[1]
    )
    monkeypatch.setattr(
        Job, "add", lambda job, t: (samples.append((job.tokens[:], seen.pop())), add(job, t))
    )
    rng = random.Random(0)
    chats = [session(llm, system=f"You are number {n}.", temperature=0) for n in range(3)]
    streams, cached = [], 0

    def words():
        return "".join(rng.choices(["cat", "dog", "-", "sun"], k=rng.randint(1, 20)))

    for _ in range(250):
        index = rng.randrange(3)
        chat, action = chats[index], rng.randrange(12)
        if action == 0:
            chat.undo()
        elif action == 1:
            rng.choice(chat.messages)["content"] = words()
        elif action == 2:
            tokens = samples[-1][0] if samples and rng.random() < 0.5 else [1, 70, 71]
            llm.create_completion(tokens, max_tokens=1)
            samples.append((llm.input_ids[: llm.n_tokens].tolist(), logits_of(llm, llm.ctx, -1)))
            if rng.random() < 0.5:
                llm.reset()
        elif action == 3:
            chat.save(tmp_path / f"{index}.json", cache=True)
            chats[index] = ChatSession.load(tmp_path / f"{index}.json", llm, handler=Handler())
        elif action == 4:
            streams.append(chat.stream(words()))
        elif action in (5, 6) and streams:
            next(streams[-1], None)
        elif action == 7:
            ask_many(llm, [words() for _ in range(3)], system="Hello", max_tokens=2, seed=0)
        else:
            cached += chat.ask(words(), draft=rng.random() < 0.5, repeat_penalty=1).cached_tokens
    assert cached > 1000
    assert any(chat._dropped for chat in chats)
    for tokens, logits in samples[::3]:
        fresh.reset()
        fresh.eval(tokens)
        np.testing.assert_allclose(logits, logits_of(fresh, fresh.ctx, -1), atol=0.02)


@pytest.mark.parametrize("options", [{"temperature": 0}, {"temperature": 0.9, "seed": 3}])
def test_a_reply_is_the_librarys_own(narrow_llm, options):
    options = {**options, "max_tokens": 16, "repeat_penalty": 1.3}
    narrow_llm.reset()
    theirs = narrow_llm.create_chat_completion([{"role": "user", "content": "Hi"}], **options)
    ours = session(narrow_llm, **options).ask("Hi")
    assert ours.text == theirs["choices"][0]["message"]["content"]
    assert ours.prompt_tokens == theirs["usage"]["prompt_tokens"]


def test_a_real_loop_is_stopped(tiny):
    chat = session(tiny, temperature=0, repeat_penalty=0.1, max_tokens=None)  # rewards repeating
    assert chat.ask("Hi").finish_reason == "loop"


@pytest.mark.parametrize("scale", [np.inf, 0])  # with no weights, all logits are equal
def test_non_finite_logits_are_an_error(tmp_path, scale):
    chat = session(load_tiny(write_tiny(tmp_path / "nan.gguf", scale=scale)))
    with pytest.raises(NonFiniteLogitsError, match="doctor"):
        chat.ask("Hi")
    assert chat.messages == []


def test_a_closed_model_is_an_error_and_not_a_crash(tiny):
    chat = session(tiny)
    stream = chat.stream("Hi")
    next(stream)
    tiny.close()
    for use in (lambda: next(stream), lambda: chat.ask("Hi"), lambda: session(tiny)):
        with pytest.raises(ValueError, match="closed"):
            use()


def test_chats_that_take_turns_keep_their_caches_within_the_bound(tiny, monkeypatch):
    def second_round():
        chats = [session(tiny, system=letter * 100) for letter in "abc"]
        return [chat.ask("Hi").cached_tokens > 100 for chat in chats * 2][3:]

    assert second_round() == [True, True, True]
    monkeypatch.setattr(shelf, "SHELF_BYTES", 1000)
    assert second_round() == [False, False, False]


@pytest.mark.parametrize("fault", [None, "flipped", "cut", "empty", "foreign", "edited"])
def test_only_a_sound_saved_cache_is_used(tiny, tmp_path, fault):
    path, cache = tmp_path / "chat.json", tmp_path / "chat.json.kv"
    chat = session(tiny, system="x" * 100)
    chat.ask("Hi")
    chat.save(path, cache=True)
    data = cache.read_bytes()
    damaged = {"flipped": data[:-1] + bytes([data[-1] ^ 1]), "cut": data[:-99], "empty": b""}
    cache.write_bytes(damaged.get(fault, data))
    if fault == "edited":
        path.write_text(path.read_text().replace("xxx", "yyy"))
    model = write_tiny(tmp_path / "other.gguf", seed=1) if fault == "foreign" else tiny.model_path
    reopened = ChatSession.load(path, load_tiny(model), handler=Handler())
    assert (reopened.ask("Hi").cached_tokens > 100) == (fault is None)


def test_drafts_keep_the_meaning_of_a_seed(tiny, steps):
    options = {"max_tokens": 100, "temperature": 0.3, "repeat_penalty": 1}
    replies, counts = [], []
    for draft in (False, True):
        steps.clear()
        replies.append([session(tiny, **options).ask("Hi", seed=n, draft=draft) for n in range(8)])
        counts.append(len(steps))
    assert [reply.text for reply in replies[0]] == [reply.text for reply in replies[1]]
    assert counts[1] < counts[0]


def test_drafts_copy_a_text_in_few_steps(narrow_llm, dictate, steps):
    text = "The ferry leaves at nine each morning, unless the wind has turned to the north. " * 2
    chat = session(narrow_llm, max_tokens=60, draft=True)
    dictate(chat, text)
    reply = chat.ask(f"Copy this:\n{text}")
    assert reply.text == text
    assert len(steps) < reply.new_tokens / 2


def test_ask_many_refills_slots_and_answers_as_ask_does(tiny, steps):
    prompts = [f"{n}" * (1 + n % 7) for n in range(80)]
    options = {"max_tokens": 12, "seed": 1, "stop": list("abcdefgh"), "system": "Common start"}
    replies = ask_many(tiny, prompts, **options)
    sizes = steps[1:]
    assert (sizes[0], sizes) == (16, sorted(sizes, reverse=True))
    assert min(reply.cached_tokens for reply in replies) > len("Common start")
    alone = [session(tiny, **options).ask(prompt).text for prompt in prompts]
    assert sum(reply.text == text for reply, text in zip(replies, alone, strict=True)) >= 78


def test_an_interrupt_keeps_the_finished_replies(tiny, dictate):
    dictate(session(tiny), "a" * 35, then=KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt) as caught:
        ask_many(tiny, ["Hi"] * 40, max_tokens=2)
    assert [reply.text for reply in caught.value.replies[:16]] == ["aa"] * 16
    assert caught.value.replies[-1].finish_reason == "interrupted"


@pytest.mark.parametrize("kind", ["lfm2", "mamba"])
def test_a_model_that_cannot_be_cut_back_reads_only_the_last_exchange(kind, tmp_path, dictate):
    template = (llama_source() / "models/templates/Qwen3.5-4B.jinja").read_text(encoding="utf-8")
    llm = load_tiny(write_tiny(tmp_path / "tiny.gguf", kind, template=template), n_ctx=4096)
    chats, read = [session(llm, max_tokens=30) for _ in range(2)], []
    for number in range(20):
        for chat in chats:
            dictate(chat, "Hm.</think>Yes.")
            reply = chat.ask(f"{number:02}?")
            read.append(reply.prompt_tokens - reply.cached_tokens)
    assert reply.prompt_tokens > 1300 and max(read) < 100


def test_a_state_that_the_user_loads_is_not_taken_for_a_chats(tiny):
    first, second = (session(tiny, system=letter * 50) for letter in "ab")
    first.ask("Hi")
    state = tiny.save_state()
    second.ask("Hi")
    tiny.load_state(state)
    assert second.ask("Hi").cached_tokens == 0


def test_an_interrupt_inside_the_model_does_not_cost_the_cache(tiny, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    chat = session(tiny, system="a" * 50)
    chat.ask("Hi")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Loop, "_sample", interrupt)
        chat.ask("More")
    assert chat.ask("Again").cached_tokens > 50


def test_ask_many_with_fewer_tokens_than_slots(tiny):
    bare = "{{ messages[-1].content }}"
    replies = ask_many(tiny, ["a", "b"], max_tokens=1, template=bare)
    assert [reply.prompt_tokens for reply in replies] == [2, 2]


def test_a_chat_can_use_less_than_the_whole_context(tiny):
    chat = session(tiny, max_tokens=None, temperature=5, seed=0)
    chat.context_size = 64
    reply = chat.ask("Hi")
    assert reply.prompt_tokens + reply.new_tokens == 64
    with pytest.raises(ValueError, match="64 to 512"):
        chat.context_size = 513


def test_a_copy_of_the_folder_needs_only_llama_cpp_python(small_gguf, tmp_path):
    shutil.copytree(Path(aidemo.chat.__file__).parent, tmp_path / "mychat")
    (tmp_path / "libraries").mkdir()
    for name in ["llama_cpp", "numpy", "jinja2", "markupsafe", "diskcache", "typing_extensions"]:
        found = Path(__import__(name).__file__)
        found = found.parent if found.stem == "__init__" else found
        for part in filter(Path.exists, (found, found.with_suffix(".libs"))):
            (tmp_path / "libraries" / part.name).symlink_to(part)
    script = f"""
import sys; sys.path[:0] = [".", "libraries"]
from llama_cpp import Llama
from mychat import ChatSession
llm = Llama({str(small_gguf)!r}, verbose=False)
chat = ChatSession(llm, temperature=0, max_tokens=9)
chat.ask("What is the capital of France?")
chat.save("chat.json", cache=True)
assert ChatSession.load("chat.json", llm).ask("Sure?").cached_tokens
for options in [dict(schema=dict(type="boolean")), dict(images=[b""])]:
    try:
        chat.ask("Sure?", **options)
    except ImportError as error:
        print(error)
"""
    command = [sys.executable, "-I", "-S", "-c", script]  # -S: no installed packages at all
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Paris" in done.stdout
    assert "pip install llguidance" in done.stdout and "pip install pillow" in done.stdout
