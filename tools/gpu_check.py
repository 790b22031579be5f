"""Proves that llama.cpp, GPTQ and AWQ run on this machine's NVIDIA GPU, times them, and reports.

A check that fails does not stop the others. Only the standard library is imported at first,
because the machine may have nothing else yet.
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aidemo
from aidemo.machine import extras
from aidemo.machine.facts import describe
from aidemo.machine.install import carry_out, packages, plan_here
from aidemo.machine.install.plan import Options, slow_start
from aidemo.machine.resources import gpus

ROOT = Path(__file__).parents[1]
REPORT = ROOT / "build" / "gpu-check.md"
VERSIONS = "aidemo llama-cpp-python torch triton transformers gptqmodel optimum"
QUESTIONS = ("What is the capital of France?", "And of Italy?")


@dataclass
class Trial:
    scratch: Path
    wheel: Path | None
    model: str  # "" for random weights
    on_gpu: bool  # False only to rehearse this tool

    def require(self, condition: object, failure: str) -> None:
        if self.on_gpu and not condition:
            raise RuntimeError(failure)


def engine(trial: Trial) -> str:
    options = Options(wheel=trial.wheel, compile_cuda=False)
    plan = plan_here(describe(), options)
    carry_out(plan)
    machine = describe()
    advice = " ".join(plan.notes) or "To compile for this GPU, run: aidemo install"
    trial.require(machine.engine.gpus, f"llama-cpp-python {machine.engine}. {advice}")
    if trial.model:  # only a download needs more than the engine
        packages.install(extras.requirements(""), machine)
    return f"{machine.engine.features}\n{slow_start(machine, machine.engine) or ''}"


def _gguf(trial: Trial) -> Path:
    from tools.random_model import write_gguf

    if trial.model:
        return aidemo.fetch(f"{trial.model}:Q8_0")
    return write_gguf(trial.scratch / "random.gguf")


def offload(trial: Trial) -> str:
    """The same tokens with no layer and with every layer on the GPU."""
    import numpy as np

    from aidemo.machine.engine import import_llama_cpp

    path, api, rows, lines = _gguf(trial), import_llama_cpp(), [], []
    for layers in (0, -1):
        llm = aidemo.load(path, n_ctx=512, n_gpu_layers=layers)
        ids = llm.tokenize(b"The quick brown fox jumps over the lazy dog. " * 20)[:128]
        seconds = []
        for part in (ids, ids, *([token] for token in ids[:32])):  # the first part only warms up
            start = time.perf_counter()
            llm.eval(part)
            api.llama_synchronize(llm.ctx)
            seconds.append(time.perf_counter() - start)
        logits = api.llama_get_logits_ith(llm.ctx, -1)
        rows.append(np.ctypeslib.as_array(logits, (llm.n_vocab(),)).copy())
        llm.close()
        prefill, decode = len(ids) / seconds[1], 32 / sum(seconds[2:])
        lines.append(f"n_gpu_layers={layers}: prefill {prefill:.0f}, decode {decode:.0f} tokens/s")
    agreement = np.corrcoef(rows[0], rows[1])[0, 1]
    if not agreement > 0.99:
        raise RuntimeError(f"The GPU's logits differ from the CPU's: correlation {agreement:.3f}.")
    placed = _placement(path)
    trial.require(placed and all("CUDA" in line for line in placed), "Layers stayed on the CPU.")
    return "\n".join([placed[-1], *lines, f"correlation of their logits: {agreement:.5f}"])


def _placement(path: Path) -> list[str]:
    """llama.cpp's own word on where each layer went."""
    from contextlib import redirect_stderr
    from io import StringIO

    with redirect_stderr(StringIO()) as log:
        aidemo.load(path, n_ctx=512, n_gpu_layers=-1, verbose=True).close()
    return [line for line in log.getvalue().splitlines() if "assigned to device" in line]


def _talk(llm: Any) -> str:
    session = aidemo.ChatSession(llm, max_tokens=32, temperature=0, handler=lambda _: None)
    first, second = map(session.ask, QUESTIONS)
    if not (first.new_tokens and second.cached_tokens):
        raise RuntimeError(f"No reply, or no cache was used again: {first!r} {second!r}")
    return (
        f"{ascii(first.text[:40])}, first token after {first.first_token_s:.2f} s; "
        f"next turn after {second.first_token_s:.2f} s, at {second.tokens_per_s or 0:.0f} tokens/s"
    )


def chat(trial: Trial) -> str:
    llm = aidemo.load(_gguf(trial), n_ctx=2048)
    said, start = _talk(llm), time.perf_counter()
    replies = aidemo.ask_many(llm, QUESTIONS * 8, max_tokens=32, progress=False)
    speed = sum(reply.new_tokens for reply in replies) / (time.perf_counter() - start)
    llm.close()
    return f"{said}\n16 prompts together: {speed:.0f} tokens/s"


def packed(trial: Trial) -> str:
    """Make GPTQ and AWQ, chat with each, and score both against their source."""
    packages.install(extras.requirements("", "quantize"), describe())
    import torch

    from aidemo.compare import compare
    from aidemo.quantize import quantize
    from tools.random_model import write_folder

    trial.require(torch.cuda.is_available(), f"torch {torch.__version__} finds no GPU.")
    source = aidemo.fetch(trial.model) if trial.model else write_folder(trial.scratch / "source")
    folders, lines = [trial.scratch / "gptq", trial.scratch / "awq"], []
    for folder in folders:
        start = time.perf_counter()
        quantize(source, folder.name, folder, calibration_tokens=512)
        made = time.perf_counter() - start
        pipe = aidemo.load(folder)
        layer = next(module for module in pipe.model.modules() if hasattr(module, "qweight"))
        trial.require(layer.qweight.is_cuda, f"The {folder.name} weights are not on the GPU.")
        lines += [
            f"{folder.name}: made in {made:.0f} s, runs on {type(layer).__name__}",
            _talk(pipe),
        ]
    result = compare(source, *folders, window=256, max_tokens=512, repeats=2)
    if (worst := max(model.kl for model in result.models)) > 1:
        raise RuntimeError(f"A quantized model is far from its source: KL {worst:.2f}.\n{result}")
    return "\n".join([*lines, "", str(result)])


def run_checks(trial: Trial, checks: list[Callable[[Trial], str]]) -> tuple[str, bool]:
    """The report, and whether all passed."""
    sections, passed = [], True
    for check in checks:
        print(f"== {check.__name__}", flush=True)
        start = time.perf_counter()
        try:
            verdict, text = "pass", check(trial)
        except Exception as error:
            verdict, text, passed = "FAIL", f"{type(error).__name__}: {error}", False
        title = f"{check.__name__}: {verdict} in {time.perf_counter() - start:.0f} s"
        sections.append(f"## {title}\n\n```text\n{text.strip()}\n```")
    versions = ", ".join(f"{name} {extras.installed_version(name)}" for name in VERSIONS.split())
    model = trial.model or "random weights, so the replies are nonsense"
    head = "# GPU check" if trial.on_gpu else "# GPU check, rehearsed without a GPU"
    about = f"```text\n{describe()}\n```\n\n{versions}\n\nModel: {model}"
    report = "\n\n".join([head, about, *sections]) + "\n"
    return report.replace(str(Path.home()), "~"), passed  # It is for sending to others.


def _describe_package(folder: Path) -> None:
    """Let this checkout count as installed. pip would need the network for its build tool."""
    from pip._vendor import tomli  # Python 3.10 has no tomllib

    project = tomli.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    lines = ["Metadata-Version: 2.1", "Name: aidemo", f"Version: {project['version']}"]
    lines += [f"Requires-Dist: {each}" for each in project["dependencies"]]
    for extra, wanted in project["optional-dependencies"].items():
        lines.append(f"Provides-Extra: {extra}")
        lines += [f"Requires-Dist: {each}; extra == '{extra}'" for each in wanted]
    (info := folder / f"aidemo-{project['version']}.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("\n".join(lines) + "\n", encoding="utf-8")
    sys.path.append(str(folder))
    paths = [os.environ.get("PYTHONPATH"), str(folder)]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wheel", default="", help="llama-cpp-python's; no network is then used")
    parser.add_argument("--model", default="", help="a safetensors model, in place of random ones")
    parser.add_argument("--cpu", action="store_true", help="rehearse, and require no GPU")
    args = parser.parse_args(arguments)
    wheel = Path(args.wheel).expanduser().absolute() if args.wheel else None
    if not (gpus() or args.cpu):
        parser.error("nvidia-smi finds no GPU here, so there is nothing to check.")
    if wheel:  # What it depends on must be installed, or lie beside it.
        os.environ.update(PIP_NO_INDEX="1", PIP_FIND_LINKS=wheel.parent.as_uri())
    with tempfile.TemporaryDirectory() as scratch:
        if not extras.installed_version("aidemo"):
            _describe_package(Path(scratch, "metadata"))
        trial = Trial(Path(scratch), wheel, args.model, on_gpu=not args.cpu)
        report, passed = run_checks(trial, [engine, offload, chat, packed])
    REPORT.parent.mkdir(exist_ok=True)
    REPORT.write_text(report, encoding="utf-8")
    print(f"\n{report}\nThis report is in {REPORT}. Read it, and please send it to us.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
