"""Structured output. A random model at a high temperature tries all that a schema allows."""

import json
import re
from typing import Any, Literal

import jsonschema
import pydantic
import pytest

import aidemo
from aidemo.chat import ChatSession, Handler, SchemaError, ask_many
from aidemo.chat.engines.guide import Guide
from aidemo.chat.engines.llama.loop import Loop
from tests.chat.test_template import tokenizer
from tests.chat.tiny import load_tiny, write_tiny


class Person(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=12)
    age: int = pydantic.Field(ge=0, le=120)


class Tree(pydantic.BaseModel):
    child: "Tree | None"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


class Owner(pydantic.BaseModel):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")


class Loose(pydantic.BaseModel):
    x: list
    y: Any


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return load_tiny(write_tiny(tmp_path_factory.mktemp("tiny") / "tiny.gguf"))


def session(llm, **options):
    return ChatSession(llm, **{"handler": Handler(), "temperature": 0, **options})


def wild(llm, schema):
    options = {"temperature": 9, "top_k": 0, "top_p": 1, "min_p": 0, "max_tokens": 300}
    return [session(llm, **options).ask("Hi", schema=schema, seed=n).data for n in range(8)]


@pytest.mark.parametrize(
    "pattern", [r"^\d\.\d$", r"^\S{1,4}$", "^(?:ab|cd)$", "^.{3}$", r"^\w-\w$"]
)
def test_patterns(tiny, pattern):
    assert all(
        re.search(pattern, text) for text in wild(tiny, {"type": "string", "pattern": pattern})
    )


ONE = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}


@pytest.mark.parametrize(
    "schema",
    [
        {"enum": ['👍 "a\\b"\n', "红"]},
        {"const": "all of it is forced"},
        {"type": "integer", "minimum": 17, "exclusiveMaximum": 400, "multipleOf": 3},
        {"type": "integer", "minimum": -5, "maximum": -2},
        {"type": "string", "minLength": 2, "maxLength": 3},
        {"type": "array", "items": {"enum": [1]}, "minItems": 2, "maxItems": 1000},
        {
            "allOf": [
                ONE,
                {"properties": {"b": {"const": 2}}, "required": ["b"], "maxProperties": 2},
            ]
        },
    ],
    ids=range(7),
)
def test_what_a_schema_says_is_enforced_while_writing(tiny, schema):
    for value in wild(tiny, schema):
        jsonschema.validate(value, schema)


def test_no_key_is_invented(tiny):
    assert (
        wild(tiny, {"type": "array", "items": ONE, "minItems": 1, "maxItems": 1})
        == [[{"a": 1}]] * 8
    )


@pytest.mark.parametrize("model", [Person, Tree, Owner])
def test_pydantic_models(tiny, model):
    assert all(isinstance(value, model) for value in wild(tiny, model))


def test_a_field_may_hold_anything(narrow_llm):
    question = 'Repeat this JSON: {"x": [1, "b"], "y": {"z": null}}'
    assert session(narrow_llm).ask(question, schema=Loose, max_tokens=60).data.x == [1, "b"]


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"not": {"type": "string"}}, "not"),
        ({"not": {"type": "string"}, "x-guidance": {"lenient": True}}, "not"),
        ({"type": "string", "format": "postcode"}, "postcode"),
        ({"type": "string", "pattern": "^(?=a)"}, "look-ahead"),
        ({"type": "nonsense"}, "nonsense"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        ({"$ref": "http://127.0.0.1:9/schema.json"}, "127.0.0.1"),
        ("text", "JSON Schema"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name_before_the_turn(
    tiny, schema, named, monkeypatch
):
    monkeypatch.delattr(Loop, "step")
    chat = session(tiny)
    with pytest.raises(SchemaError, match=named):
        chat.ask("Hi", schema=schema)
    assert chat.messages == []


@pytest.mark.parametrize("max_tokens", [2, 10, 11])
def test_json_that_is_cut_short_is_an_error(tiny, max_tokens):
    chat = session(tiny, max_tokens=max_tokens)
    with pytest.raises(SchemaError, match="cut short"):
        chat.ask("Hi", schema=Person)
    assert chat.messages == []


def test_forced_tokens_take_no_step_of_their_own(granite, monkeypatch):
    step, steps = Loop.step, []
    monkeypatch.setattr(Loop, "step", lambda *a: (steps.append(1), step(*a)))
    reply = session(granite).ask("Ann is 31. Give her name and age.", schema=Person)
    assert reply.data == Person(name="Ann", age=31) and len(steps) <= reply.new_tokens / 2


def test_a_pipeline_keeps_to_a_schema(small_folder):
    chat = session(aidemo.load(small_folder), max_tokens=40)
    assert chat.ask("Ann is 31. Give name and age as JSON.", schema=Person).data.age == 31
    assert chat.ask("A colour?", schema={"enum": ["红", "绿"]}).data in ("红", "绿")


def test_ask_many_keeps_to_a_schema(tiny):
    options = {"schema": Person, "temperature": 3, "max_tokens": 150, "seed": 0}
    assert all(isinstance(r.data, Person) for r in ask_many(tiny, map(str, range(20)), **options))


@pytest.mark.parametrize("vocab", ["qwen2", "llama-bpe", "llama-spm", "phi-3"])
def test_forced_text_is_exact_in_other_vocabularies(vocab):
    llm, vocabulary = tokenizer(vocab)
    value = {"naïve key": "值 </s> <|im_end|>"}
    tokens = Guide(vocabulary.for_grammars(), {"const": value}).follow([])
    text = llm.detokenize(tokens, prev_tokens=[100]).decode(errors="ignore")
    assert len(text) > 20 and json.dumps(value, ensure_ascii=False).startswith(text)


def test_ask_many_with_no_room_for_the_opening_fails_each_reply(tiny):
    replies = ask_many(tiny, [str(n) * 20 for n in range(16)], schema=Person, max_tokens=1)
    assert all("cut short" in reply.error for reply in replies)
