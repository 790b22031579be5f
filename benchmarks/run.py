"""Run the workloads and print a Markdown table of medians, spreads, ratios and peak memory.

Every measurement has a fresh process. Contenders take turns, so that they meet the same noise,
and each round has its own seed, which gives all of them the same new inputs.
"""

import argparse
import multiprocessing
import os
import resource
import statistics
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial

import aidemo
from benchmarks import commands, decoding, header, pictures, records, waiting

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass
class Workload:
    measure: Callable[[str, str, int], float]
    unit: str
    contenders: list[str]  # the first is the one that the others are compared with


def workloads(source: str) -> dict[str, Workload]:
    all_three = ["aidemo", "library", "llama-server"]
    shown = ["llama-bench", "terminal", "notebook", "widget", "library, all threads"]
    lengths = [f"{who}, {n} tokens" for who in ("aidemo", "library") for n in ("200", "4,000")]
    pair, drafts = ["aidemo", "library"], ["aidemo", "without drafts"]
    short = [*shown, "library"]
    return {
        "outgrown": Workload(waiting.outgrown_chat, "s", all_three),
        "two-chats": Workload(waiting.two_chats, "s", all_three),
        "reopen": Workload(waiting.reopening, "s", ["aidemo", "reading it again"]),
        "many": Workload(waiting.many_prompts, "tokens/s", [*all_three, "llama-server, tuned"]),
        "json": Workload(records.one_by_one, "s", all_three),
        "json-right": Workload(records.fields_right, "%", all_three),
        "json-many": Workload(records.many, "s", ["aidemo", "llama-server, tuned"]),
        "photograph": Workload(pictures.first_answer, "s", ["llama.cpp", "transformers"]),
        "follow-up": Workload(pictures.follow_up, "s", pair),
        "tool": Workload(waiting.tool_answer, "s", ["aidemo", "llama-server"]),
        "cancel": Workload(
            partial(waiting.cancelling, source=source), "s", ["llama.cpp", "transformers"]
        ),
        "draft-edit": Workload(partial(decoding.drafted, task="edit"), "tokens/s", drafts),
        "draft-prose": Workload(partial(decoding.drafted, task="prose"), "tokens/s", drafts),
        "prefill-512": Workload(partial(waiting.prefill, tokens=512), "s", pair),
        "prefill-3000": Workload(partial(waiting.prefill, tokens=3000), "s", pair),
        "decode-short": Workload(partial(decoding.plain, depth=32), "tokens/s", short),
        "decode-deep": Workload(partial(decoding.plain, depth=2048), "tokens/s", shown),
        "python-cost": Workload(decoding.python_cost, "ms", lengths),
        "chat-length": Workload(waiting.chat_length, "s", ["100 turns", "1,000 turns"]),
        "transformers": Workload(
            partial(waiting.tenth_turn, source=source), "s", ["aidemo", "pipeline"]
        ),
        "header": Workload(header.read, "s", list(header.READERS)),
        "commands": Workload(commands.run, "s", list(commands.COMMANDS)),
    }


def _measured(work: Workload, who: str, model: str, seed: int) -> tuple[float, float]:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # notices and the peers' logs
    value = work.measure(who, model, seed)
    peaks = [resource.getrusage(of) for of in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    return value, max(peak.ru_maxrss for peak in peaks) / (
        2**20 if sys.platform == "darwin" else 1024
    )


def report(name: str, work: Workload, model: str, seeds: range) -> None:
    results: dict[str, list[tuple[float, float]]] = {who: [] for who in work.contenders}
    for seed in seeds:
        for who in work.contenders:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
                results[who].append(child.submit(_measured, work, who, model, seed).result())
    first = [value for value, _ in results[work.contenders[0]]]
    for who, runs in results.items():
        values, peaks = zip(*runs, strict=True)
        ratio = statistics.median(value / base for value, base in zip(values, first, strict=True))
        figure = f"{statistics.median(values):.3g} {work.unit}"
        spread = f"{min(values):.3g} to {max(values):.3g}"
        print(
            f"| {name} | {who} | {figure} | {spread} | {ratio:.2f} | {max(peaks):.0f} |", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "names", nargs="*", help=f"of: {', '.join(workloads(MODEL))} (default: all)"
    )
    parser.add_argument("--model", default=MODEL, help="a safetensors model")
    parser.add_argument("--type", default="Q8_0", help="the GGUF type to run it in")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--seed", type=int, default=100, help="chooses the inputs")
    given = parser.parse_args()
    chosen = workloads(given.model)
    if unknown := set(given.names) - set(chosen):
        parser.error(f"no workload is called {', '.join(unknown)}")
    model = str(aidemo.fetch(f"{given.model}:{given.type}"))
    print(f"{given.model}:{given.type}, median of {given.runs}\n")
    print(
        "| Workload | Contender | Median | Spread | Over the first | Peak MiB |\n"
        + "|---" * 6
        + "|"
    )
    for name in given.names or chosen:
        report(name, chosen[name], model, range(given.seed, given.seed + given.runs))
