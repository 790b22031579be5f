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
        script[:] = [*chat._engine.prompter.vocabulary.encode(text), then]

    monkeypatch.setattr(Job, "add", add_dictated)
    return dictate


@pytest.fixture(scope="session")
def narrow_llm(small_gguf):
    return aidemo.load(small_gguf, n_ctx=256)
