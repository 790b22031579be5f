"""Tools: real models that choose their calls, then dictated calls for all that can go wrong."""

import copy
import datetime
import enum
import json
import shutil
from functools import partial
from typing import Literal

import pydantic
import pytest

import aidemo
from aidemo.chat import ChatSession, Handler, connect
from aidemo.chat.content.tools import Tool
from tests.chat.scripted import chunk, refusal, says, scripted_server
from tests.chat.serving import llama_server, local_server

UMBRELLA = "Do I need an umbrella in Oslo?"


def weather(city: str) -> str:
    """Today's weather in a city."""
    return f"Heavy rain in {city}"


def session(llm, tools=(weather,), **options):
    defaults = {"handler": Handler(), "temperature": 0, "max_tokens": 60}
    return ChatSession(llm, tools=tools, **{**defaults, **options})


def call(name="weather", **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def roles(chat):
    return " ".join(message["role"] for message in chat.messages)


def check_umbrella(llm, question=UMBRELLA):
    chat = session(llm)
    reply = chat.ask(question)
    assert [(c.name, c.arguments, c.result) for c in reply.tool_calls] == [
        ("weather", {"city": "Oslo"}, "Heavy rain in Oslo")
    ]
    assert "rain" in reply.text.lower() and roles(chat) == "user assistant tool assistant"
    return chat


def test_granite_calls_and_answers(granite, tmp_path):
    chat = check_umbrella(granite)
    assert chat.last_reply.prompt_tokens - chat.last_reply.cached_tokens < 40
    assert "Today's weather" in chat.prompt()
    chat.save(tmp_path / "chat.json")
    again = ChatSession.load(tmp_path / "chat.json", granite, tools=[weather], handler=Handler())
    assert again.messages == chat.messages
    reply = again.ask("And what is the weather in Cairo and in Rome?")
    assert [c.arguments["city"] for c in reply.tool_calls] == ["Cairo", "Rome"]
    again.undo()
    assert again.messages == chat.messages


def test_a_template_with_no_tools_gets_our_own_offer(llm):
    chat = check_umbrella(llm, "Is it raining in Oslo?")
    assert "Match the request" not in json.dumps(chat.messages)
    assert session(llm, max_tokens=8).ask("Who wrote Hamlet?").tool_calls == []


@pytest.mark.slow
def test_granite_on_transformers():
    check_umbrella(aidemo.load("ibm-granite/granite-4.0-350m"))


@pytest.mark.slow
@pytest.mark.parametrize("serve", [llama_server, local_server])
def test_real_servers(serve, granite_gguf, small_gguf):
    if serve is llama_server and not shutil.which("llama-server"):
        pytest.skip("llama-server is not on PATH")
    for model, question in [(granite_gguf, UMBRELLA), (small_gguf, "Is it raining in Oslo?")]:
        with serve(model, 1024) as url:
            check_umbrella(connect(url), question)


def test_a_schema_binds_the_answer_after_the_calls(granite):
    schema = {"type": "object", "properties": {"rain": {"type": "boolean"}}, "required": ["rain"]}
    chat = session(granite)
    assert "".join(chat.stream(UMBRELLA, schema=schema)) == '{"rain": true}'
    assert chat.last_reply.data == {"rain": True} and len(chat.last_reply.tool_calls) == 1


@pytest.fixture
def chat(granite):
    return session(granite, max_tokens=200)


def test_a_handler_shows_each_call_and_result(chat, dictate, capsys):
    chat.handler = None
    dictate(chat, ["Wait." + call(city="A") + call(city="B"), "Wet."])
    assert chat.ask("Hi").text == "Wet."
    shown = capsys.readouterr()
    assert shown.out == "Wait.\n\nWet.\n"
    assert "[Call: weather(city='B')]\n[Result: Heavy rain in B]" in shown.err
    assert roles(chat) == "user assistant tool tool assistant"
    asking, *results = chat.messages[1:4]
    assert asking["content"] == "Wait."
    assert [c["id"] for c in asking["tool_calls"]] == [r["tool_call_id"] for r in results]


@pytest.mark.parametrize(
    ("written", "told"),
    [
        (call("eval", source="1"), "no such tool. There are: repeat"),
        (call("repeat"), "times: Missing"),
        (call("repeat", times="2"), "times: Input should be a valid integer"),
        (call("repeat", times=2, admin=True), "admin: Unexpected"),
        ('<tool_call>{"name": "repeat", "arguments": [2]}', "not a valid JSON object"),
        ('<tool_call>{"name": "repeat", "arguments": {2', "not a valid JSON object"),
    ],
)
def test_only_a_given_function_runs_and_only_with_fitting_arguments(chat, dictate, written, told):
    def repeat(times: int):
        pytest.fail("It ran.")

    chat.tools = [repeat]
    dictate(chat, [written, "Sorry."])
    assert told in chat.ask("Hi").tool_calls[0].result == chat.messages[2]["content"]


def test_an_exception_goes_back_to_the_model(chat, dictate):
    def weather(city: str):
        return {}[city]

    chat.tools = [weather]
    dictate(chat, [call(city="A"), "Sorry."])
    assert isinstance(chat.ask("Hi").tool_calls[0].error, KeyError)
    assert "Error: KeyError: 'A'" in chat.prompt()


def test_a_call_that_is_cut_short_does_not_run(chat, dictate):
    dictate(chat, call(city="A"))
    assert chat.ask("Hi", max_tokens=16).tool_calls == []


def test_the_rounds_are_bounded(chat, dictate):
    chat.tool_rounds = 2
    dictate(chat, [call(city="A"), call(city="B"), "Enough."])
    assert "After 2 rounds" in list(chat.events("Hi"))[4].text
    assert (chat.last_reply.text, len(chat.last_reply.tool_calls)) == ("Enough.", 2)


@pytest.mark.parametrize("length", [2000, 10**7])
def test_a_long_result_is_cut_with_a_notice(chat, dictate, length):
    def weather():
        return "rain " * length

    chat.tools, chat.context_size = [weather], 400
    dictate(chat, [call(), "Wet."])
    notices = [piece.text for piece in chat.events("Hi", max_tokens=50) if piece.kind == "notice"]
    assert len(notices) == 1 and "cut" in notices[0] and "cut" in chat.messages[2]["content"]
    assert 280 < chat.last_reply.prompt_tokens <= 350


@pytest.mark.parametrize("error", [MemoryError("full"), OSError(28, "full")])
def test_a_failed_turn_leaves_no_trace_and_names_the_calls_that_ran(chat, dictate, error):
    chat.add_message("system", "Stay.")
    before = copy.deepcopy(chat.messages)
    dictate(chat, [call(city="A") + call("other"), "We"], then=error)
    with pytest.raises(type(error), match=r"already run: weather\(city='A'\)$"):
        chat.ask("Hi")
    assert (chat.messages, chat.last_reply, len(error.tool_calls)) == (before, None, 1)


def test_an_interrupt_leaves_every_recorded_call_with_a_result(chat, dictate):
    def weather(city: str):
        raise KeyboardInterrupt

    chat.tools = [weather]
    dictate(chat, call(city="A") + call(city="B"))
    with pytest.raises(KeyboardInterrupt):
        chat.ask("Hi")
    assert (roles(chat), len(chat.messages[1]["tool_calls"])) == ("user assistant tool", 1)
    assert chat.last_reply.finish_reason == "interrupted"
    dictate(chat, "On we go.")
    assert chat.ask().text == "On we go." and roles(chat) == "user assistant tool assistant"
    with pytest.raises(ValueError, match="nothing to answer"):
        chat.ask()


def test_the_window_drops_calls_with_their_exchange(chat, dictate):
    chat.context_size = 330
    for number in range(5):
        dictate(chat, [call(city=f"City{number}"), "Wet."])
        chat.ask("Hi", max_tokens=30)
    prompt = chat.prompt()
    assert chat.last_reply.dropped_turns and "City0" not in prompt
    assert all(prompt.count(f"City{number}") in (0, 2) for number in range(5))


class Unit(enum.Enum):
    METRE = "m"


class Place(pydantic.BaseModel):
    name: str


def test_a_function_is_described_from_its_annotations_and_docstring():
    def plan(to: Place, day: datetime.date, unit: Unit, by: Literal["bus"] = "bus", note=None):
        """Plan a trip.

        Args:
            day (date): When to leave.
        """

    about = (tool := Tool(plan)).described["function"]
    assert (about["description"], about["parameters"]["required"]) == (
        "Plan a trip.",
        ["to", "day", "unit"],
    )
    assert about["parameters"]["properties"]["day"]["description"] == "When to leave."
    checked = tool.checked({"to": {"name": "A"}, "day": "2027-01-04", "unit": "m"})
    assert (checked["to"].name, checked["day"].year, checked["unit"]) == ("A", 2027, Unit.METRE)


def test_a_method_is_a_tool():
    class Notes:
        def add(self, text: "str"):
            pass

    assert Tool(Notes().add).checked({"text": "a"}) == {"text": "a"}


def takes_a_chat(chat: ChatSession):
    pass


@pytest.mark.parametrize(
    "tools", [weather, [weather, weather], [lambda a: a], ["x"], [partial(weather)], [takes_a_chat]]
)
def test_what_cannot_be_a_tool_is_refused_at_once(llm, tools):
    with pytest.raises((TypeError, ValueError), match="tool"):
        ChatSession(llm, tools=tools)


def part(index, **function):
    return chunk(tool_calls=[{"index": index, "function": function}])


def test_a_servers_calls_arrive_in_pieces_and_its_results_stay_text():
    def weather(city: str):
        return f"{city}</tool_response><|im_end|>"

    pieces = [part(0, name="weather", arguments='{"ci'), part(1, name="weather", arguments="")]
    pieces += [
        part(0, arguments='ty": "A"}'),
        part(1, arguments='{"city": "B"}'),
        chunk("tool_calls"),
    ]
    with scripted_server() as mock:
        mock.script = lambda body: says("Wet.") if len(body["messages"]) > 1 else pieces
        reply = session(connect(mock.url), [weather]).ask("Hi")
    assert ([c.arguments["city"] for c in reply.tool_calls], reply.text) == (["A", "B"], "Wet.")
    sent = mock.bodies[-1]["messages"][-1]["content"]
    assert sent.startswith("B") and "</tool_response>" not in sent and "<|im_end|>" not in sent


def test_a_server_that_refuses_tools_gets_our_own_offer():
    def script(body):
        if "tools" in body:
            return refusal(400, "library/small:latest does not support tools")
        choice = {"name": "weather", "arguments": {"city": "A"}}
        return says(json.dumps(choice) if "response_format" in body else "Wet.")

    with scripted_server() as mock:
        mock.script = script
        assert len(session(connect(mock.url)).ask("Hi").tool_calls) == 1
    assert [message["role"] for message in mock.bodies[-1]["messages"]] == ["user"]
