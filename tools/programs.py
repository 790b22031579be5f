"""Programs from conda-forge that tests run against: llama-server, llama-perplexity and Ollama.

Run as a script, it installs them once and prints the folder to put on PATH.
"""

import shutil
import subprocess
from pathlib import Path

from aidemo.machine.platforms import home

PROGRAMS = {"llama.cpp": ("llama-server", "llama-perplexity"), "ollama": ("ollama",)}


def micromamba(action: str, prefix: Path, *packages: str) -> None:
    program = shutil.which("micromamba") or shutil.which("mamba") or shutil.which("conda")
    if not program:
        raise FileNotFoundError("This needs micromamba, mamba or conda on PATH.")
    options = ["--quiet", "--yes", "--override-channels", "-c", "conda-forge", "-p", str(prefix)]
    subprocess.run([program, action, *options, *packages], stdout=subprocess.DEVNULL, check=True)


def installed() -> Path:
    """A folder with links to the three, and not an environment's own, which has much else."""
    folder = home() / "programs"
    (folder / "bin").mkdir(parents=True, exist_ok=True)
    # An environment each: beside llama.cpp, Ollama loads the wrong ggml and aborts.
    for package, programs in PROGRAMS.items():
        links = [folder / "bin" / program for program in programs]
        if not all(link.exists() for link in links):
            shutil.rmtree(folder / package, ignore_errors=True)  # from an install that was stopped
            micromamba("create", folder / package, f"{package}=*=cpu*")
            for link in links:
                link.unlink(missing_ok=True)
                link.symlink_to(folder / package / "bin" / link.name)
    return folder / "bin"


if __name__ == "__main__":
    print(installed())
