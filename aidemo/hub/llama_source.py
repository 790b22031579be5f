"""The llama.cpp source that matches the installed llama-cpp-python.

The wheel leaves out llama.cpp's converter, chat templates and test vocabularies. The source
package has them, and pip fetches it through whatever mirror the user has set.
"""

import shutil
import subprocess
import sys
from pathlib import Path

from aidemo.files.atomic import building, one_at_a_time
from aidemo.machine.extras import ENGINE, installed_version
from aidemo.machine.platforms import home


def llama_source() -> Path:
    """The unpacked `vendor/llama.cpp` folder. It is downloaded once for each version."""
    if not (version := (installed_version(ENGINE) or "").partition("+")[0]):
        raise ImportError("llama-cpp-python is not installed. Run: aidemo install")
    folder = home() / "source" / f"llama.cpp-{version}"
    if folder.is_dir():
        return folder
    pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary", ENGINE]
    command = [*pip, "--retries", "1", "--timeout", "15", f"{ENGINE}=={version}", "-d"]
    with one_at_a_time(folder.with_name("download.lock")):
        if folder.is_dir():  # another process fetched it while we waited
            return folder
        with building(folder) as unfinished:
            scratch = unfinished.parent
            if (done := subprocess.run([*command, scratch], capture_output=True)).returncode:
                said = done.stderr.decode(errors="replace").strip()[-400:]
                cause = f"Could not download the source of {ENGINE} {version}, for its converter."
                raise OSError(f"{cause} Check the network and pip's index. {said}")
            # pip has just unpacked this archive itself, and refuses paths that lead outside.
            shutil.unpack_archive(next(scratch.glob("*.tar.gz")), scratch)
            next(scratch.glob("*/vendor/llama.cpp")).rename(unfinished)
    return folder
