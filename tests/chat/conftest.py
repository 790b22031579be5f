import pytest

import aidemo
from aidemo.chat.engines.local import Job


@pytest.fixture
def dictate(monkeypatch):
    """Choose the model's next words. The engine, the tokenizer and the cache stay real."""
    add, script = Job.add, []

    def add_dictated(job, token):
        if not script:
            return add(job, token)
        step = script.pop(0)
        if isinstance(step, BaseException):
            raise step
        return add(job, min(job.ends) if step is None else step)

    def dictate(chat, text, then=None):
        """`text` is one reply, or a list of them for the rounds of one turn."""
        encode = chat._engine.prompter.vocabulary.encode
        replies = [text] if isinstance(text, str) else text
        script[:] = [step for reply in replies for step in (*encode(reply), None)][:-1] + [then]

    monkeypatch.setattr(Job, "add", add_dictated)
    return dictate


@pytest.fixture(scope="session")
def granite_gguf():
    return aidemo.fetch("ibm-granite/granite-4.0-350m:Q8_0")


@pytest.fixture(scope="session")
def granite(granite_gguf):
    return aidemo.load(granite_gguf, n_ctx=1024)


@pytest.fixture(scope="session")
def narrow_llm(small_gguf):
    return aidemo.load(small_gguf, n_ctx=256)
