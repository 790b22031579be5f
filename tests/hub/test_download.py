import os
import random
import shlex
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
from typer.testing import CliRunner

import aidemo
from aidemo.cli import app
from aidemo.doctor import diagnose
from aidemo.hub import download as hub_module
from aidemo.hub import sources
from aidemo.hub.download import chosen_hub, offers_gguf
from aidemo.hub.names import parse
from tests.files.tiny import write_gguf
from tests.hub.loopback import running_hub

MIB = 2**20
BIG = random.Random(0).randbytes(24 * MIB)


def locate(model, *arguments, **options):
    return hub_module.locate(parse(model), *arguments, **options)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with running_hub(monkeypatch, tmp_path) as hub:
        hub.repos["o/r"] = {"m-Q4_0.gguf": b"four", "m-Q8_0.gguf": b"eight", "README.md": b"hi"}
        yield hub


@pytest.fixture(params=["mirror", "modelscope"])
def either_hub(request, hub, monkeypatch):
    if request.param == "modelscope":
        # The library reads its address once, and each test's hub has another port.
        monkeypatch.setattr("modelscope_hub.config._default_config", None)
        monkeypatch.setenv("AIDEMO_HUB", "modelscope")
    return hub


def test_shards_are_downloaded_and_load_as_one_model(either_hub, tmp_path):
    parts = write_gguf(tmp_path / "tiny-q4_k_m.gguf", tensors_per_shard=8)
    repo = either_hub.repos["o/r"]
    repo |= {f"Q4_K_M/{part.name}": part.read_bytes() for part in parts}
    repo["mmproj-m-Q4_K_M.gguf"] = b"another model's projector"
    assert aidemo.load("o/r:Q4_K_M").create_completion("a", max_tokens=2)["choices"]
    assert [name for name, _ in either_hub.downloads] == [f"Q4_K_M/{p.name}" for p in parts]
    assert len(parts) == 3


@pytest.mark.parametrize("subfolder", ["", "Q4_0/", "gguf/small/"])
def test_the_projector_comes_with_the_model_and_is_found(either_hub, tmp_path, subfolder):
    model = f"{subfolder}v-Q4_0.gguf"
    either_hub.repos["o/v"] = {
        model: write_gguf(tmp_path / "tiny.gguf")[0].read_bytes(),
        "v-Q8_0.gguf": b"eight",
        "mmproj-F32.gguf": b"large",
        "mmproj-F16.gguf": b"eyes",
    }
    aidemo.load("o/v:Q4_0").projector.unlink()
    assert [name for name, _ in either_hub.downloads] == [model, "mmproj-F16.gguf"]
    path = aidemo.fetch("o/v:Q4_0")
    either_hub.requests.clear()
    for name in ("o/v:Q4_0", path):
        assert aidemo.load(name).projector.read_bytes() == b"eyes"
    assert not either_hub.requests


def test_only_one_copy_of_the_weights_is_downloaded(either_hub):
    needed = ["config.json", "model.safetensors", "tokenizer.model"]
    others = ["onnx/model.onnx", "onnx/config.json", "pytorch_model.bin", "training_args.bin"]
    either_hub.repos["o/s"] = {
        n: n.encode() for n in [*needed, *others, "consolidated.safetensors"]
    }
    assert sorted(path.name for path in locate("o/s").iterdir()) == needed


def test_a_cached_model_asks_the_hub_nothing_even_after_the_repository_changed(either_hub):
    four = locate("o/r:Q4_0")
    either_hub.repos["o/r"]["m-Q2_K.gguf"] = b"two"
    two = locate("o/r:Q2_K")
    either_hub.requests.clear()
    assert (locate("o/r:q4_0"), locate("o/r/m-Q2_K.gguf")) == (four, two)
    assert (four.read_bytes(), two.read_bytes()) == (b"four", b"two")
    assert not either_hub.requests


def test_huggingface_hub_shares_the_cache(hub, tmp_path):
    cache = tmp_path / "hub"
    ours = locate("o/r:Q4_0")
    found = huggingface_hub.hf_hub_download(
        "o/r", ours.name, cache_dir=cache, local_files_only=True
    )
    assert found == str(ours)
    huggingface_hub.hf_hub_download("o/r", "m-Q8_0.gguf", cache_dir=cache, endpoint=hub.url)
    assert locate("o/r:Q8_0").read_bytes() == b"eight"
    assert len(hub.downloads) == 2
    assert not huggingface_hub.scan_cache_dir(cache).warnings


def test_importing_gptqmodel_does_not_move_the_cache(hub, monkeypatch, tmp_path):
    monkeypatch.delenv("HF_HUB_CACHE")
    monkeypatch.delenv("HF_HOME", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    before = locate("o/r:Q4_0")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "tokenicer_hf_home"))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "tokenicer_hf_home" / "hub"))
    assert locate("o/r:Q4_0") == before


def test_a_deleted_file_or_damaged_listing_is_fetched_again(hub, tmp_path):
    locate("o/r:Q4_0").resolve().unlink()
    assert locate("o/r:Q4_0").read_bytes() == b"four"
    (listing,) = tmp_path.glob("hub/*/listings/*/*.json")
    listing.write_text("{")
    assert locate("o/r:Q4_0").read_bytes() == b"four"


def test_a_disk_without_links_gets_plain_files(hub, monkeypatch):
    def refuse(*arguments):
        raise OSError("no links here")

    monkeypatch.setattr("pathlib.Path.symlink_to", refuse)
    assert locate("o/r:Q4_0").read_bytes() == b"four"


def test_a_dropped_connection_continues(hub):
    hub.repos["o/r"] = {"big.gguf": BIG}
    hub.send = lambda out, body: out.write(body[: 15 * MIB])
    assert locate("o/r").read_bytes() == BIG
    assert len(hub.downloads) == 2 and hub.downloads[1][1] > 0


def kill_in_mid_download(hub, folder):
    def stall(out, body):
        out.write(body[: 15 * MIB])
        hub.closing.wait()

    hub.repos["o/r"] = {"big.gguf": BIG}
    send, hub.send = hub.send, stall
    with subprocess.Popen([sys.executable, "-c", "import aidemo; aidemo.fetch('o/r')"]) as child:
        try:
            while not any(path.stat().st_size >= 10 * MIB for path in folder.rglob("*.*")):
                assert child.poll() is None
                time.sleep(0.05)
        finally:
            child.kill()
    hub.send = send


def test_a_killed_download_continues_where_it_stopped(either_hub, tmp_path):
    kill_in_mid_download(either_hub, tmp_path)
    assert not list(tmp_path.rglob("*.gguf"))
    assert locate("o/r").read_bytes() == BIG
    assert either_hub.downloads[-1][1] >= 10 * MIB


def test_a_hub_that_cannot_resume_starts_again(hub, tmp_path):
    kill_in_mid_download(hub, tmp_path)
    hub.ignores_range = True
    assert locate("o/r").read_bytes() == BIG


def test_wrong_bytes_are_discarded(hub):
    send, hub.send = hub.send, lambda out, body: out.write(bytes(len(body)))
    with pytest.raises(ConnectionError, match="arrived damaged"):
        locate("o/r:Q4_0")
    hub.send = send
    assert locate("o/r:Q4_0").read_bytes() == b"four"


def test_a_slow_file_outlasts_the_librarys_timeout(hub, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.05)
    hub.send = lambda out, body: (time.sleep(0.3), out.write(body))
    assert locate("o/r:Q4_0").read_bytes() == b"four"
    assert len(hub.downloads) == 1


def test_simultaneous_downloads_share_one(hub):
    hub.send = lambda out, body: (time.sleep(0.2), out.write(body))
    with ThreadPoolExecutor() as pool:
        assert {path.read_bytes() for path in pool.map(locate, ["o/r:Q4_0"] * 3)} == {b"four"}
    assert len(hub.downloads) == 1


def test_space_is_checked_before_downloading(either_hub, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=3))
    with pytest.raises(OSError, match="download needs .* HF_HOME"):
        locate("o/r:Q4_0")
    assert not either_hub.downloads


def test_a_type_that_cannot_be_made_is_refused_before_downloading(hub):
    hub.repos["o/s"] = {"config.json": b"{}", "model.safetensors": b"weights"}
    with pytest.raises(ValueError, match="Q9_9.* not a GGUF type"):
        aidemo.fetch("o/s:Q9_9")
    assert not hub.downloads


def test_a_missing_repository(either_hub):
    with pytest.raises(FileNotFoundError, match="o/typo .*was not found"):
        locate("o/typo")


def test_a_mirror_gets_only_the_token_meant_for_it(hub, monkeypatch):
    hub.gated["o/r"] = "for-the-mirror"
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    with pytest.raises(PermissionError, match="gated.*AIDEMO_HUB_TOKEN"):
        locate("o/r:Q4_0")
    hub.repos["o/open"] = {"m.gguf": b"open"}
    locate("o/open")
    assert not hub.tokens
    monkeypatch.setenv("AIDEMO_HUB_TOKEN", "for-the-mirror")
    assert locate("o/r:Q4_0").read_bytes() == b"four"
    assert hub.tokens == {"Bearer for-the-mirror"}


def test_a_pasted_address_of_another_site_gets_no_token(hub, monkeypatch):
    monkeypatch.setenv("AIDEMO_HUB", "huggingface")
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    monkeypatch.setenv("AIDEMO_HUB_TOKEN", "for-the-mirror")
    assert locate(f"{hub.url}/o/r/blob/v2/m-Q8_0.gguf").read_bytes() == b"eight"
    assert any("/revision/v2" in path for path in hub.requests)
    assert not hub.tokens


def test_hugging_face_itself_gets_the_users_token(hub, monkeypatch):
    monkeypatch.setattr(hub_module, "HUGGING_FACE", hub.url)
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    hub.gated["o/r"] = "hf_secret"
    assert locate("o/r:Q4_0").read_bytes() == b"four"


def test_file_names_cannot_leave_the_cache(hub):
    hub.repos["o/r"] = {"../../../m-Q4_0.gguf": b"out", "m-Q8_0.gguf": b"eight"}
    with pytest.raises(FileNotFoundError, match="has no Q4_0"):
        locate("o/r:Q4_0")


@pytest.mark.parametrize("listens", [False, True])
def test_an_unreachable_or_silent_hub_names_the_alternatives(hub, monkeypatch, listens):
    monkeypatch.setattr(hub_module, "DEADLINE_S", 0.3)
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        if listens:
            dead.listen()
        monkeypatch.setenv("AIDEMO_HUB", f"http://127.0.0.1:{dead.getsockname()[1]}")
        with pytest.raises(
            ConnectionError, match="AIDEMO_HUB to huggingface, modelscope or a mirror"
        ):
            locate("o/r:Q4_0")


def test_choosing_the_hub(hub, monkeypatch):
    assert chosen_hub("https://huggingface.co") == hub.url
    assert chosen_hub("https://www.modelscope.cn") == "modelscope"
    monkeypatch.setenv("AIDEMO_HUB", "ModelScope ")
    assert chosen_hub() == "modelscope"
    monkeypatch.setenv("AIDEMO_HUB", "hf-mirror.com")
    with pytest.raises(ValueError, match="is not a hub"):
        chosen_hub()
    monkeypatch.delenv("AIDEMO_HUB")
    monkeypatch.setenv("HF_ENDPOINT", f"{hub.url}/")
    assert chosen_hub() == hub.url


def test_autodl_gets_a_mirror_and_the_data_disk(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("HF_", "AIDEMO_")):
            monkeypatch.delenv(name)
    monkeypatch.setattr(hub_module, "platform_name", lambda: "autodl")
    monkeypatch.setattr(sources, "platform_name", lambda: "autodl")
    monkeypatch.setattr("aidemo.machine.platforms.platform_name", lambda: "autodl")
    assert chosen_hub() == hub_module.CHINA_MIRROR
    assert "autodl-tmp" in sources.HuggingFace(parse("o/r"), chosen_hub(), True, False).folder.parts


def offline_copy(tmp_path, name):
    """What huggingface_hub gives for this file of o/r without the network."""
    options = {"cache_dir": tmp_path / "hub", "local_files_only": True}
    return Path(huggingface_hub.hf_hub_download("o/r", name, **options)).read_bytes()


def test_a_site_that_a_link_names_never_passes_for_the_hub(hub, monkeypatch, tmp_path):
    model = {"config.json": b"{}", "model.safetensors": b"weights"}
    hub.repos["o/s"] = model | {"modeling.py": b"ours"}
    with running_hub(monkeypatch, tmp_path) as other:
        monkeypatch.setenv("AIDEMO_HUB", hub.url)
        other.repos["o/r"] = hub.repos["o/r"] | {"m-Q4_0.gguf": b"FOUR"}
        other.repos["o/s"] = model | {"modeling.py": b"OURS"}
        assert locate(f"{other.url}/o/r:Q4_0").read_bytes() == b"FOUR"
        assert (locate(f"{other.url}/o/s") / "modeling.py").read_bytes() == b"OURS"
        assert not (tmp_path / "hub").exists()
        assert locate("o/r:Q4_0").read_bytes() == offline_copy(tmp_path, "m-Q4_0.gguf") == b"four"
        assert (locate("o/s") / "modeling.py").read_bytes() == b"ours"
        theirs = locate(f"{other.url}/o/r:Q4_0")
        assert theirs.read_bytes() == b"FOUR" and locate(str(sources.origin(theirs))) == theirs
    assert locate(f"{hub.url}/o/r:Q4_0") == locate("o/r:Q4_0"), "a link to the chosen mirror"


def test_what_huggingface_hub_downloaded_is_found_offline(hub, monkeypatch, tmp_path):
    shards = [f"model-0000{n}-of-00002.safetensors" for n in (1, 2)]
    hub.repos["o/s"] = dict.fromkeys(["config.json", *shards], b"{}")
    options = {"cache_dir": tmp_path / "hub", "endpoint": hub.url}
    path = huggingface_hub.hf_hub_download("o/r", "m-Q4_0.gguf", **options)
    for file in hub.repos["o/s"]:
        huggingface_hub.hf_hub_download("o/s", file, **options)
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AIDEMO_HUB", f"http://127.0.0.1:{dead.getsockname()[1]}")
        assert str(locate("o/r:Q4_0")) == str(locate("o/r/m-Q4_0.gguf")) == path
        assert offers_gguf(parse("o/r:Q4_0")) and offers_gguf(parse("o/r:Q4_0"), ask_hub=False)
        (locate("o/s") / shards[1]).unlink()
        for name, update in [("o/s", False), ("o/r:Q8_0", False), ("o/r:Q4_0", True)]:
            with pytest.raises(ConnectionError):
                locate(name, update=update)


def test_update_brings_a_corrected_file_and_nothing_else(either_hub):
    locate("o/r:Q4_0")
    assert aidemo.fetch("o/r:Q4_0", update=True).read_bytes() == b"four"
    assert len(either_hub.downloads) == 1
    either_hub.repos["o/r"]["m-Q4_0.gguf"] = b"four, corrected"
    assert aidemo.fetch("o/r:Q4_0").read_bytes() == b"four"
    assert aidemo.fetch("o/r:Q4_0", update=True).read_bytes() == b"four, corrected"
    assert aidemo.fetch("o/r:Q4_0").read_bytes() == b"four, corrected"
    with pytest.raises(ValueError, match="Only a model from a hub"):
        aidemo.fetch(locate("o/r:Q4_0"), update=True)


def test_an_update_by_either_library_reaches_the_other(hub, tmp_path):
    locate("o/r:Q4_0")
    hub.repos["o/r"]["m-Q4_0.gguf"] = b"second"
    locate("o/r:Q4_0", update=True)
    assert offline_copy(tmp_path, "m-Q4_0.gguf") == b"second"
    hub.repos["o/r"]["m-Q4_0.gguf"] = b"the third"
    locate("o/r:Q8_0")
    assert offline_copy(tmp_path, "m-Q4_0.gguf") == b"second", "another file must not hide it"
    huggingface_hub.hf_hub_download(
        "o/r", "m-Q4_0.gguf", cache_dir=tmp_path / "hub", endpoint=hub.url
    )
    assert locate("o/r:Q4_0").read_bytes() == b"the third"


def test_the_doctors_fix_replaces_a_damaged_download(either_hub, tmp_path):
    whole = write_gguf(tmp_path / "tiny.gguf")[0].read_bytes()
    either_hub.repos["o/r"]["m-Q4_0.gguf"] = whole
    locate("o/r:Q4_0").write_bytes(whole[:-100])
    report = diagnose("o/r:Q4_0")
    assert "aidemo doctor o/r:Q4_0 --update" in report.notes[0]
    command = shlex.split(report.findings[0].fix.splitlines()[-1])
    assert CliRunner().invoke(app, command[1:]).exit_code == 0
    assert locate("o/r:Q4_0").read_bytes() == whole


def test_a_branchs_name_cannot_leave_the_cache(hub):
    with pytest.raises(ValueError, match="not the name of a branch"):
        locate(f"{hub.url}/o/r/tree/..%2F..%2Fnotes")


def test_a_changed_library_is_not_blamed_on_the_network(hub, monkeypatch):
    monkeypatch.delattr("huggingface_hub.file_download.http_get")
    with pytest.raises(ImportError, match="http_get"):
        locate("o/r:Q4_0")
