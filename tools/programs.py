"""Programs from conda-forge that tests run against: llama-server, llama-perplexity and Ollama.

Run as a script, it installs them once and prints the folder to put on PATH.
"""

import shutil
import subprocess
from pathlib import Path

from aidemo.machine.paths import home


def micromamba(action: str, prefix: Path, *packages: str) -> None:
    program = shutil.which("micromamba") or shutil.which("mamba") or shutil.which("conda")
    if not program:
        raise FileNotFoundError("This needs micromamba, mamba or conda on PATH.")
    options = ["--quiet", "--yes", "--override-channels", "-c", "conda-forge", "-p", str(prefix)]
    subprocess.run([program, action, *options, *packages], stdout=subprocess.DEVNULL, check=True)


def installed() -> Path:
    """A folder with links to the three, and not the environment's own, which has much else."""
    prefix, links = home() / "programs" / "env", home() / "programs" / "bin"
    if not links.exists():
        shutil.rmtree(prefix, ignore_errors=True)  # left by an install that was stopped
        micromamba("create", prefix, "llama.cpp=*=cpu*", "ollama=*=cpu*")
        links.mkdir()
        for name in ("llama-server", "llama-perplexity", "ollama"):
            (links / name).symlink_to(prefix / "bin" / name)
    return links


if __name__ == "__main__":
    print(installed())
