"""What aidemo is measured against: the library as tutorials use it, and llama.cpp's programs."""

import json
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from aidemo.hub.llama_source import llama_source
from aidemo.machine.platforms import home
from aidemo.machine.resources import usable_cpus

# ChatSession's defaults, given to every contender.
SAMPLING = {"temperature": 0.7, "top_p": 0.95, "top_k": 40, "min_p": 0.05, "repeat_penalty": 1.1}
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def program(name: str) -> Path:
    """llama-server or llama-bench, built once for this machine from the installed version."""
    source = llama_source()
    build = home() / "programs" / source.name
    if not (build / "bin" / name).exists():
        from llama_cpp import llama_supports_gpu_offload

        print(f"Building {name}, which takes a few minutes...", flush=True)
        left_out = ("BUILD_UI", "USE_PREBUILT_UI", "BUILD_TESTS", "OPENSSL")
        flags = [f"-DLLAMA_{part}=OFF" for part in left_out]
        flags += ["-DCMAKE_BUILD_TYPE=Release", f"-DGGML_CUDA={int(llama_supports_gpu_offload())}"]
        for command in (
            ["cmake", "-S", str(source), "-B", str(build), *flags],
            ["cmake", "--build", str(build), "-j", str(usable_cpus()), "--target", name],
        ):
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return build / "bin" / name


def library(model: str, n_ctx: int, **options: Any) -> Any:
    from llama_cpp import Llama

    return Llama(model, n_ctx=n_ctx, n_gpu_layers=-1, verbose=False, **options)


def texts(chunks: Iterator[Any]) -> Iterator[str]:
    for chunk in chunks:
        if chunk["choices"] and (text := chunk["choices"][0]["delta"].get("content")):
            yield text


def bench_speed(model: str, tokens: int, depth: int) -> float:
    """Tokens per second by llama-bench, with the flash attention that it chooses itself."""
    options = ["-p", "0", "-n", str(tokens), "-d", str(depth), "-t", str(usable_cpus()), "-r", "3"]
    command = [str(program("llama-bench")), "-m", model, *options, "-o", "json"]
    output = subprocess.run(command, check=True, capture_output=True).stdout
    return sorted(json.loads(output)[0]["samples_ts"])[1]


class Server:
    """A running llama-server, with the library's method name so that workloads fit both."""

    def __init__(self, url: str) -> None:
        self.url = url

    def create_chat_completion(self, messages: Any, stream: bool = False, **options: Any) -> Any:
        body = json.dumps({"messages": messages, "stream": stream, **options}).encode()
        headers = {"Content-Type": "application/json"}
        response = _DIRECT.open(
            urllib.request.Request(f"{self.url}/v1/chat/completions", body, headers)
        )
        if not stream:
            return json.load(response)
        return (json.loads(line[6:]) for line in response if line.startswith(b"data: {"))


@contextmanager
def server(model: str, n_ctx: int, *flags: str) -> Iterator[Server]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = ["-c", str(n_ctx), "-t", str(usable_cpus()), "--host", "127.0.0.1", *flags]
    command = [str(program("llama-server")), "-m", model, "--port", str(port), *options]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while not _ready(f"http://127.0.0.1:{port}"):
                if process.poll() is not None:
                    raise RuntimeError(f"llama-server did not start: {' '.join(command)}")
                time.sleep(0.1)
            yield Server(f"http://127.0.0.1:{port}")
        finally:
            process.kill()


def _ready(url: str) -> bool:
    try:
        return _DIRECT.open(f"{url}/health").status == 200
    except OSError:
        return False
