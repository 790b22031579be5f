import pytest

from aidemo.hub.llama_source import llama_source
from tests.hub.loopback import running_hub
from tests.rehearsals import qwen


@pytest.fixture(scope="session")
def qwen_repositories(tmp_path_factory):
    return qwen.repositories(tmp_path_factory.mktemp("qwen"))


@pytest.fixture(scope="module")
def qwen_hub(qwen_repositories, tmp_path_factory):
    """A hub that has only Qwen. The caches are new, so no random weights reach the real ones."""
    folder, source = tmp_path_factory.mktemp("caches"), llama_source()
    (folder / "home").mkdir()
    (folder / "home/source").symlink_to(source.parent)
    with pytest.MonkeyPatch.context() as patch, running_hub(patch, folder) as hub:
        patch.delenv("AIDEMO_PRESET", raising=False)
        hub.repos = qwen_repositories
        yield hub
