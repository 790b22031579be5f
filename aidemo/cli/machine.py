"""`aidemo env` and `aidemo install`."""

import re
from pathlib import Path
from typing import Annotated

import typer
from typer import Option


def env(json: Annotated[bool, Option("--json", help="Print JSON.")] = False) -> None:
    """Show this machine, and whether llama.cpp can really offload to a GPU."""
    from aidemo.machine.facts import describe
    from aidemo.machine.install.plan import fits, slow_start

    machine = describe()
    print(machine.to_json() if json else machine)
    if not json and not fits(machine):
        print("\nllama-cpp-python does not fit this machine. Run: aidemo install")
    if not json and (note := slow_start(machine, machine.engine)):
        print(f"\n{note}")


def install(
    dry_run: Annotated[bool, Option("--dry-run", help="Only print the commands.")] = False,
    build: Annotated[bool, Option("--build", help="Compile, whatever is installed.")] = False,
    wheel: Annotated[Path | None, Option(help="Install this wheel.")] = None,
    arch: Annotated[str, Option(help="GPUs to compile for, such as 75 (a T4) or 75,89.")] = "",
    quick: Annotated[bool, Option("--quick", help="Compile sooner: no flash attention.")] = False,
    jobs: Annotated[int | None, Option(min=1, help="Compilers at once; default: by RAM.")] = None,
) -> None:
    """Install the right llama-cpp-python for this machine, and verify it."""
    from aidemo.machine import engine, facts
    from aidemo.machine.install import carry_out, plan_here
    from aidemo.machine.install.plan import Options, slow_start

    if wheel and (build or arch or quick or jobs):
        raise typer.BadParameter("--wheel compiles nothing, so it takes no build options.")
    if wheel and not (wheel := wheel.expanduser().absolute()).is_file():
        raise typer.BadParameter(f"There is no file {wheel}.")
    targets = re.findall(r"[^\s,;]+", re.sub(r"\.|sm_?|compute_|-real|a\b", "", arch.lower()))
    if not all(re.fullmatch(r"\d{2,3}", each) for each in targets):
        raise typer.BadParameter(f"--arch takes numbers, not {arch!r}. A T4 is 75, a 4090 is 89.")
    machine = facts.describe()
    if quick and not (machine.gpus or arch):
        raise typer.BadParameter("--quick is a CUDA build, and no GPU is visible. Add --arch.")
    plan = plan_here(machine, Options(build, wheel, tuple(map(int, targets)), quick, jobs))
    if plan.routes or not plan.obstacles:
        print(plan, flush=True)
    if not dry_run or not plan.routes:  # with no route, this only reports the obstacles
        carry_out(plan)
        if machine.gpus and (note := slow_start(machine, engine.probe())):
            print(note)
