import pytest

import aidemo
from aidemo.hub.llama_source import llama_source
from tests.hub.loopback import running_hub
from tests.rehearsals import qwen
from tools.offline import EMBEDDING_MODELS


@pytest.fixture(scope="session")
def qwen_repositories(tmp_path_factory):
    return qwen.repositories(tmp_path_factory.mktemp("qwen"))


@pytest.fixture(scope="session")
def embedding_repositories():
    """The real model with which the English lesson 14 searches."""
    name = EMBEDDING_MODELS["en"]
    files = [path for path in aidemo.fetch(name).iterdir() if path.is_file()]
    return {name: {path.name: path.read_bytes() for path in files}}


@pytest.fixture(scope="module")
def qwen_hub(qwen_repositories, embedding_repositories, tmp_path_factory):
    """A hub with only Qwen to chat. The caches are new, so no random weights reach real ones."""
    folder, source = tmp_path_factory.mktemp("caches"), llama_source()
    (folder / "home").mkdir()
    (folder / "home/source").symlink_to(source.parent)
    with pytest.MonkeyPatch.context() as patch, running_hub(patch, folder) as hub:
        patch.delenv("AIDEMO_PRESET", raising=False)
        hub.repos = qwen_repositories | embedding_repositories
        yield hub
