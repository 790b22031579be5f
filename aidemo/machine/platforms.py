"""Recognise the cloud notebook platforms, and where files belong on each."""

import os
import re
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
# A wheel holds the texts inside the package; a checkout has them beside it.
DATA = _PACKAGE / "data" if (_PACKAGE / "data").is_dir() else _PACKAGE.parent / "data"
AUTODL_DATA = Path("/root/autodl-tmp")
AUTODL_TURBO = Path("/etc/network_turbo")


def platform_name() -> str:
    """One of "colab", "kaggle", "autodl" and "local"."""
    # Kaggle's image is built on Colab's and carries its marker too, so Kaggle comes first.
    if "KAGGLE_KERNEL_RUN_TYPE" in os.environ:
        return "kaggle"
    if "COLAB_RELEASE_TAG" in os.environ:
        return "colab"
    # A shell opened over SSH lacks the container's variables, but sees its data disk.
    if "AutoDLContainerUUID" in os.environ or os.path.isdir(AUTODL_DATA):
        return "autodl"
    return "local"


def github_proxy() -> dict[str, str]:
    """The variables of AutoDL's GitHub accelerator. It slows other hosts: set it per command."""
    if platform_name() != "autodl" or not AUTODL_TURBO.is_file():
        return {}
    script = AUTODL_TURBO.read_text(encoding="utf-8")
    names = r"https?_proxy|no_proxy|REQUESTS_CA_BUNDLE|SSL_CERT_FILE"
    return dict(re.findall(rf"""export\s+({names})=["']?([^\s"';&]+)""", script))


def home() -> Path:
    """The package's cache: made models, built wheels, the llama.cpp source."""
    if chosen := os.environ.get("AIDEMO_HOME"):
        return Path(chosen).expanduser().absolute()
    if platform_name() == "autodl":  # its system disk holds only 30 GB
        return AUTODL_DATA / "aidemo"
    return Path("~/.cache/aidemo").expanduser()
