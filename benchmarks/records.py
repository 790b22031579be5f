"""Structured output: records of five to eight fields, taken from model-written sentences."""

import json
import random
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import Any, NamedTuple

import aidemo
from aidemo.chat import Handler
from benchmarks.waiting import engine

VALUES: dict[str, Any] = {
    "name": ["Marta Keller", "Yusuf Demir", "Li Wen", "Tom Reyes", "Ada Okafor", "Ines Costa"],
    "city": ["Lyon", "Porto", "Nairobi", "Osaka", "Denver", "Gdansk"],
    "country": ["Chile", "Norway", "Kenya", "Japan", "Canada"],
    "occupation": ["nurse", "pilot", "baker", "teacher", "welder"],
    "product": ["kettle", "lamp", "tent", "printer", "violin"],
    "colour": ["red", "green", "black", "white"],
    "weekday": ["Monday", "Tuesday", "Friday", "Sunday"],
    "age": range(20, 80),
    "quantity": range(2, 10),
    "price": range(11, 400),
    "room_number": range(101, 900),
    "year": range(1990, 2026),
}
SENTENCES = [
    "{name}, a {occupation} aged {age}, has lived in {city} since {year}.",
    "On {weekday} {name} ordered {quantity} of the {colour} {product} at {price} euros each.",
    "{name} ({age}), a {occupation} from {country}, checks in to room {room_number} of our {city} "
    "hotel on {weekday}.",
    "In {year} our {city} shop sold {name} of {country} a {colour} {product}. The price was "
    "{price} dollars, and it was paid on a {weekday}.",
]


class Record(NamedTuple):
    question: str
    schema: dict[str, Any]
    truth: dict[str, Any]


def draw(rng: random.Random, sentence: str) -> Record:
    fields = sorted((key for key in VALUES if f"{{{key}}}" in sentence), key=sentence.find)
    truth = {key: rng.choice(VALUES[key]) for key in fields}
    kinds = {k: {"type": "integer" if isinstance(v, int) else "string"} for k, v in truth.items()}
    schema = {
        "type": "object",
        "properties": kinds,
        "required": fields,
        "additionalProperties": False,
    }
    return Record(f"{sentence.format(**truth)}\n\nGive {', '.join(fields)} as JSON.", schema, truth)


def extractor(who: str, llm: Any) -> Callable[[Record], Any]:
    options: Any = {"temperature": 0, "max_tokens": 200}

    def extract(record: Record) -> Any:
        if who == "aidemo":
            chat = aidemo.ChatSession(llm, handler=Handler(), **options)
            return chat.ask(record.question, schema=record.schema).data
        form = {"type": "json_object", "schema": record.schema}
        messages = [{"role": "user", "content": record.question}]
        answer = llm.create_chat_completion(messages, response_format=form, **options)
        return json.loads(answer["choices"][0]["message"]["content"])

    return extract


def one_by_one(who: str, model: str, seed: int) -> float:
    """Mean seconds for a record, after one to warm up."""
    rng = random.Random(seed)
    first, *records = [draw(rng, sentence) for sentence in [SENTENCES[-1], *SENTENCES * 2]]
    with engine(who, model, 4096) as llm:
        extract = extractor(who, llm)
        extract(first)
        start = perf_counter()
        for record in records:
            extract(record)
        return (perf_counter() - start) / len(records)


def fields_right(who: str, model: str, seed: int) -> float:
    rng, right = random.Random(seed), []
    with engine(who, model, 4096) as llm:
        for record in [draw(rng, sentence) for sentence in SENTENCES * 2]:
            found = extractor(who, llm)(record)
            right += [str(found[k]).lower() == str(v).lower() for k, v in record.truth.items()]
    return 100 * sum(right) / len(right)


def many(who: str, model: str, seed: int) -> float:
    """Seconds for 32 records of seven fields, after one to warm up."""
    rng = random.Random(seed)
    first, *records = [draw(rng, SENTENCES[2]) for _ in range(33)]
    with engine(who, model, 4096) as llm, ThreadPoolExecutor(16) as pool:
        extractor(who, llm)(first)
        start = perf_counter()
        if who == "aidemo":
            options: Any = {"schema": first.schema, "temperature": 0, "max_tokens": 200}
            aidemo.ask_many(llm, [record.question for record in records], progress=False, **options)
        else:
            list(pool.map(extractor(who, llm), records))
        return perf_counter() - start
