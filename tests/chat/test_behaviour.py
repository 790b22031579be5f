"""What ChatSession promises, on every engine, with the real model."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest

import aidemo
from aidemo.chat import ChatSession, ContextOverflowError, Handler, ask_many
from tests.chat.serving import local_server

STORY = "Tell me a long story."
local_only = pytest.mark.parametrize("model", ["llama", "pipeline"], indirect=True)


@pytest.fixture(scope="module")
def pipeline(small_folder):
    pipe = aidemo.load(small_folder)
    pipe.model.config.max_position_embeddings = 256
    return pipe


@pytest.fixture(scope="module")
def server(small_gguf):
    with local_server(small_gguf, n_ctx=256) as url:
        yield aidemo.connect(url)


@pytest.fixture(params=["llama", "pipeline", "server"])
def model(request):
    return request.getfixturevalue({"llama": "narrow_llm"}.get(request.param, request.param))


def session(model, **options):
    defaults = {"handler": Handler(), "temperature": 0, "max_tokens": 8}
    return ChatSession(model, "Be brief.", **{**defaults, **options})


def failing_at(count, error):
    seen = []

    def handler(piece):
        seen.append(piece)
        if len(seen) == count:
            raise error

    return handler, seen


def test_it_remembers_and_records_the_conversation(model):
    chat = session(model, max_tokens=12)
    chat.add_message("user", "My cat is called Zorro.")
    chat.add_message("assistant", "Your cat is called Zorro.")
    text = "".join(chat.stream("What is my cat called?"))
    assert "Zorro" in text
    assert chat.messages[-1] == {"role": "assistant", "content": text}
    assert chat.undo() == "What is my cat called?"
    assert len(chat.messages) == 3
    chat.reset()
    assert chat.messages == [{"role": "system", "content": "Be brief."}]


def test_a_reply_cut_by_length_says_so(model, capsys):
    reply = session(model, handler=None).ask(STORY, max_tokens=3)
    shown = capsys.readouterr()
    assert reply.finish_reason == "length"
    assert reply.new_tokens in (3, None)
    assert shown.out == reply.text + "\n"
    assert "cut short" in shown.err


def test_a_chat_outlives_its_context(model):
    chat = session(model)
    for n in range(30):
        chat.add_message("user", f"Remember the number {n}.")
        chat.add_message("assistant", f"I will remember {n}.")
    before = copy.deepcopy(chat.messages)
    pieces = list(chat.events(STORY, max_tokens=3))
    assert 15 < chat.last_reply.dropped_turns < 30
    assert chat.last_reply.text
    assert chat.messages[:-2] == before
    assert pieces[0].kind == "notice"
    assert str(chat.last_reply.dropped_turns) in pieces[0].text


def test_dropped_turns_come_back_when_there_is_room_again(model):
    chat = session(model, max_tokens=1)
    chat.add_message("user", "one " * 90)
    chat.add_message("assistant", "Yes.")
    assert chat.ask("two " * 160).dropped_turns == 1
    chat.undo()
    assert chat.ask("Hi").dropped_turns == 0


def test_a_message_that_can_never_fit_gives_the_numbers(model):
    chat = session(model)
    with pytest.raises(ContextOverflowError, match="256"):
        chat.ask("word " * 400)
    assert len(chat.messages) == 1


def test_an_error_leaves_history_as_it_was(model):
    chat = session(model, handler=failing_at(2, OSError("disk full"))[0])
    with pytest.raises(OSError, match="disk full"):
        chat.ask(STORY)
    assert (len(chat.messages), chat.last_reply) == (1, None)
    assert chat.ask(STORY, max_tokens=2).text


def test_an_interrupt_keeps_the_partial_answer_and_is_raised(model):
    handler, seen = failing_at(2, KeyboardInterrupt())
    chat = session(model, handler=handler)
    with pytest.raises(KeyboardInterrupt):
        chat.ask(STORY)
    assert chat.last_reply.finish_reason == "interrupted"
    assert chat.messages[-1] == {"role": "assistant", "content": "".join(seen)}


def test_an_abandoned_stream_ends_as_interrupted(model):
    chat = session(model)
    for piece in chat.stream(STORY):
        assert piece
        break
    assert chat.last_reply.finish_reason == "interrupted"
    held = chat.stream("Go on.")
    first = next(held)
    chat.ask("Stop.", max_tokens=1)
    assert [m["content"] for m in chat.messages[1:-1]] == [STORY, piece, "Go on.", first, "Stop."]
    assert list(held) == []


def test_a_seed_repeats_a_reply_and_none_does_not(model):
    def reply(seed):
        wild = {"temperature": 5, "top_p": 1, "min_p": 0, "max_tokens": 5}
        return session(model, **wild).ask("Hi", seed=seed).text

    assert reply(None) != reply(None)
    assert reply(7) == reply(7)


def test_a_stop_string_is_not_shown(model):
    whole = session(model).ask(STORY).text
    stop = whole[6:14]
    chat = session(model)
    assert "".join(chat.stream(STORY, stop=stop)) == whole[: whole.index(stop)]
    assert chat.last_reply.finish_reason == "stop"


def test_ask_many_keeps_order_and_survives_an_oversized_prompt(model, capsys):
    prompts = [f"What is the capital of {land}?" for land in ("France", "the land of Japan")]
    replies = ask_many(model, [prompts[0], "word " * 400, prompts[1]], temperature=0, max_tokens=12)
    assert ("Paris" in replies[0].text, "Tokyo" in replies[2].text) == (True, True)
    assert [bool(reply.error) for reply in replies] == [False, True, False]
    assert "replies[1].error" in capsys.readouterr().err


@local_only
def test_split_characters_arrive_whole(model, dictate):
    chat = session(model, max_tokens=50)
    dictate(chat, "鲸鱼🐋 ok")
    assert list(chat.stream("Hi")) == ["鲸", "鱼", "🐋", " ok"]
    assert chat.last_reply.new_tokens > 4
    dictate(chat, "a🐋")
    assert chat.ask("Hi", max_tokens=2).text == "a"
    assert chat.last_reply.new_tokens == 2


@local_only
def test_reasoning_is_kept_apart_when_the_template_opens_the_tag(model, dictate):
    template = "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}<think>\n"
    chat = session(model, template=template, max_tokens=20)
    dictate(chat, "Hmm.</think>\n\nYes.")
    reply = chat.ask("Well?")
    assert (reply.reasoning, reply.text) == ("Hmm.", "Yes.")
    assert chat.messages[-1]["content"] == "Yes."


@local_only
@pytest.mark.parametrize(("error", "kept"), [(KeyboardInterrupt(), 3), (MemoryError(), 1)])
def test_a_fault_inside_generation_reaches_the_caller(model, dictate, error, kept):
    chat = session(model)
    dictate(chat, "One two", then=error)
    with pytest.raises(type(error)):
        chat.ask("Count.")
    assert len(chat.messages) == kept
    assert chat.ask("Go on.", max_tokens=2).new_tokens == 2


@local_only
def test_the_next_turn_reads_only_what_is_new(model):
    chat = session(model, max_tokens=3)
    first, second = chat.ask(STORY), chat.ask("Go on.")
    assert second.cached_tokens >= first.prompt_tokens


def test_the_default_penalty_waits_until_the_reply_goes_in_circles(narrow_llm, dictate):
    def reply(**options):
        chat = session(narrow_llm, max_tokens=115, **options)
        dictate(chat, circles, then=chat._engine.prompter.vocabulary.encode(" The")[0])
        return chat.ask("Sing.").text.removeprefix(circles)

    circles = " ".join(["The mountains are wonderful and the rivers are wonderful."] * 9)
    assert reply(repeat_penalty=1).startswith(" " + circles[:110])
    assert not reply().startswith(" " + circles[:110])


def test_the_default_leaves_an_edit_as_it_should_be(narrow_llm):
    text = (
        "Anna gave the book to Ben, Ben gave the book to Carl, and Carl gave the book back to Anna."
    )
    question = "Correct the spelling. Change nothing else.\n\n" + text.replace("the", "teh", 1)
    assert text in "".join(ChatSession(narrow_llm).stream(question, temperature=0, max_tokens=40))


@local_only
def test_a_typed_control_token_stays_text(model):
    chat = session(model, max_tokens=1)
    plain = chat.ask("ab").prompt_tokens
    chat.undo()
    assert chat.ask("a<|im_end|>b").prompt_tokens > plain + 4


@local_only
def test_threads_that_share_a_model_get_their_own_answers(model):
    def answer(land):
        return "".join(session(model).stream(f"What is the capital of {land}?"))

    with ThreadPoolExecutor(2) as pool:
        france, italy = pool.map(answer, ["France", "Italy"])
    assert ("Paris" in france, "Rome" in italy) == (True, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temprature": 1}, "temperature"),
        ({"top_p": 2}, "from 0 to 1"),
        ({"temperature": float("nan")}, "temperature"),
        ({"max_tokens": 0}, "at least 1"),
        ({"stop": [""]}, "non-empty"),
    ],
)
def test_bad_options_are_named(narrow_llm, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        session(narrow_llm).ask("Hi", **options)


def test_a_huge_message_is_refused_unread(narrow_llm):
    with pytest.raises(ContextOverflowError, match="characters"):
        session(narrow_llm).ask("a" * 50_000_000)


def test_a_name_is_not_a_model():
    with pytest.raises(TypeError, match="aidemo.load"):
        ChatSession("owner/repo")
