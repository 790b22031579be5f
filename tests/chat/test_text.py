import random

import pytest

from aidemo.chat.filters import REASONING_TAGS, LoopDetector
from aidemo.chat.sampling import Sampling
from aidemo.chat.turn import Turn


def written(text, rng, question="Hi", opened="", **sampling):
    """Write `text` into a turn in random pieces, and give the reply."""
    turn = Turn([{"role": "user", "content": question}], Sampling(**sampling))
    turn.begin(opened)
    while text and not turn.finished:
        cut = rng.randint(1, 6)
        turn.write(text[:cut])
        text = text[cut:]
    turn.finish("stop")
    assert "".join(p.text for p in turn.take() if p.kind == "text") == turn.result().text
    return turn.result()


def test_a_stop_string_is_caught_however_it_is_split():
    rng = random.Random(0)
    for _ in range(1000):
        text = "".join(rng.choices("ab好", k=rng.randint(0, 30)))
        stops = ["".join(rng.choices("ab好", k=3)) for _ in range(rng.randint(1, 3))]
        end = min([text.find(stop) for stop in stops if stop in text], default=len(text))
        assert written(text, rng, stop=stops).text == text[:end]


@pytest.mark.parametrize(("opening", "closing"), REASONING_TAGS.items())
def test_reasoning_is_split_off_however_the_tags_are_split(opening, closing):
    rng = random.Random(1)
    for _ in range(30):
        rest = f"\nIs 1 < 2?\n{closing}\n\nYes."
        for reply in (written(f"\n{opening}{rest}", rng), written(rest, rng, opened=opening)):
            assert (reply.reasoning, reply.text) == ("Is 1 < 2?", "Yes.")


@pytest.mark.parametrize(
    "text",
    [
        "Models write <think>x</think> first.",
        "<thin",
        "<b>bold</b>",
        "<response>a</response>",
        "to=do",
        "Here are my reasoning steps: 1",
    ],
)
def test_text_that_only_resembles_reasoning_is_kept(text):
    reply = written(text, random.Random(2))
    assert (reply.reasoning, reply.text) == ("", text)


def test_a_stop_string_inside_reasoning_does_not_end_the_reply():
    reply = written("<think>a\n\nb</think>\n\nOne.\n\nTwo.", random.Random(3), stop=["\n\n"])
    assert (reply.reasoning, reply.text) == ("a\n\nb", "One.")


PARAGRAPH = " ".join(f"Point number {n} deserves a mention." for n in range(20)) + "\n"


@pytest.mark.parametrize("unit", ["!", "the ", "I am happy to help. ", "我不知道。", PARAGRAPH])
def test_a_runaway_repetition_stops(unit):
    reply = written("Well, here it is. " + unit * 2000, random.Random(4))
    assert reply.finish_reason == "loop"
    assert len(reply.text) < max(1700, 7 * len(unit))


@pytest.mark.parametrize(
    ("question", "text"),
    [
        ("A table", "".join(f"| {n} | none | none | none |\n" for n in range(300))),
        ("An empty table", "|   |   |   |   |\n" * 30),
        ("A rule", "-" * 120),
        ("A zero matrix", "    [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0],\n" * 12),
        ("Code", "".join(f"def f{n}(x):\n    return x + 1\n\n\n" for n in range(200))),
        ("Say hello twenty times", "Hello, world!\n" * 20),
        ("Write it 100 times", "I will not talk in class, not even quietly.\n" * 100),
        ("Write it a hundred times", "I will not talk in class, not even quietly.\n" * 100),
        ("Write it 1,000 times", "I will not talk in class.\n" * 1000),
        ("Write it 10000 more times", "No.\n" * 2000),
        ("Write it five hundred times", "I will not talk in class.\n" * 500),
        ("抄一千遍", "我再也不讲话了。\n" * 1000),
        ("Copy:\n" + "0, 0, none\n" * 400, "0, 0, none\n" * 400),
        ("把这句话抄一百遍", "我再也不在课堂上讲话了。\n" * 100),
    ],
)
def test_ordinary_repetition_goes_through(question, text):
    reply = written(text, random.Random(5), question)
    assert (reply.finish_reason, reply.text) == ("stop", text.lstrip())
    detector = LoopDetector(question, question)
    for line in text.splitlines(keepends=True):
        detector.feed(line)
    assert not detector.circling


def test_a_thought_with_no_answer_is_not_passed_over_in_silence():
    turn = Turn([{"role": "user", "content": "Hi"}], Sampling())
    turn.write("<think>Hm")
    turn.finish("stop")
    assert [piece.kind for piece in turn.take()] == ["reasoning", "notice"]
