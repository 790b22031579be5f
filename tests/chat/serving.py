"""A real OpenAI-compatible server on loopback, for tests: the one in llama-cpp-python."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def listening(command: list[str], port: int, env: Mapping[str, str]) -> Iterator[None]:
    """Run `command` for the length of the block, which begins once it answers."""
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(command, env={**os.environ, **env}, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + 300
            while not _ready(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"No server started:\n{log.read().decode(errors='replace')}")
                time.sleep(0.1)
            yield
        finally:
            process.terminate()
            try:
                process.wait(20)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


def _ready(port: int) -> bool:
    """Some servers listen at once, and answer 503 until their model is loaded."""
    try:
        with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
            connection.request("GET", "/v1/models")
            return connection.getresponse().status != 503
    except OSError:
        return False


@contextmanager
def llama_server(gguf: Path, n_ctx: int, *flags: str) -> Iterator[str]:
    port = free_port()
    command = ["llama-server", "-m", str(gguf), "-c", str(n_ctx), "-np", "1", "-t", "1", *flags]
    with listening([*command, "--host", "127.0.0.1", "--port", str(port)], port, {}):
        yield f"http://127.0.0.1:{port}/v1"


@contextmanager
def ollama(gguf_path: Path, n_ctx: int) -> Iterator[str]:
    """An Ollama of our own, with an empty home folder and its cloud features off."""
    port = free_port()
    with tempfile.TemporaryDirectory() as home:
        env = {"HOME": home, "OLLAMA_MODELS": f"{home}/models", "OLLAMA_NO_CLOUD": "1"}
        env |= {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_CONTEXT_LENGTH": str(n_ctx)}
        Path(home, "Modelfile").write_text(f"FROM {gguf_path}\nPARAMETER num_thread 1\n")
        with listening(["ollama", "serve"], port, env):
            create = ["ollama", "create", "small", "-f", f"{home}/Modelfile"]
            subprocess.run(create, env={**os.environ, **env}, check=True, capture_output=True)
            yield f"http://127.0.0.1:{port}/v1"


@contextmanager
def local_server(gguf_path: Path, n_ctx: int = 2048) -> Iterator[str]:
    """Serve `gguf_path` under the name "small", and yield the URL to connect to."""
    port = free_port()
    threads = os.environ.get("OMP_NUM_THREADS", "2")
    options = {
        "model": gguf_path,
        "model_alias": "small",
        "n_ctx": n_ctx,
        "n_threads": threads,
        "n_threads_batch": threads,
        "logits_all": "false",
        "interrupt_requests": "false",
        "verbose": "false",
    }
    command = [sys.executable, "-m", "llama_cpp.server"]
    command += [f"--{name}={value}" for name, value in options.items()]
    # In this server HOST and PORT win over the options, and conda's compilers set HOST.
    with listening(command, port, {"HOST": "127.0.0.1", "PORT": str(port)}):
        yield f"http://127.0.0.1:{port}/v1"
