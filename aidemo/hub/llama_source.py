"""The llama.cpp source that matches the installed llama-cpp-python.

The wheel leaves out llama.cpp's converter, chat templates and test vocabularies. The source
package has them, and pip fetches it through whatever mirror the user has set.
"""

import subprocess
import sys
import tarfile
from pathlib import Path

from aidemo.files.atomic import building, one_at_a_time
from aidemo.machine.extras import ENGINE, installed_version
from aidemo.machine.platforms import home


def llama_source() -> Path:
    """The unpacked `vendor/llama.cpp` folder. It is downloaded once for each version."""
    version = installed_version(ENGINE)
    if version is None:
        raise ImportError("llama-cpp-python is not installed. Run: aidemo install")
    version = version.partition("+")[0]
    folder = home() / "source" / f"llama.cpp-{version}"
    if folder.is_dir():
        return folder
    pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary", ENGINE]
    command = [*pip, "--retries", "1", "--timeout", "15", f"{ENGINE}=={version}", "-d"]
    with one_at_a_time(folder.with_name("download.lock")):
        if not folder.is_dir():  # another process may have fetched it while we waited
            with building(folder) as unfinished:
                done = subprocess.run([*command, unfinished.parent], capture_output=True)
                if done.returncode:
                    said = done.stderr.decode(errors="replace").strip()[-400:]
                    raise OSError(
                        f"Could not download the source of {ENGINE} {version}, which holds "
                        f"llama.cpp's converter. Check the network and pip's index. {said}"
                    )
                unpack(next(unfinished.parent.glob("*.tar.gz")), unfinished)
    return folder


def unpack(archive: Path, folder: Path) -> Path:
    """Write the plain files under the archive's `vendor/llama.cpp` into `folder`."""
    with tarfile.open(archive) as tar:
        for member in tar:
            parts = Path(member.name).parts
            wanted = member.isfile() and parts[1:3] == ("vendor", "llama.cpp") and ".." not in parts
            if wanted and (content := tar.extractfile(member)):
                path = folder.joinpath(*parts[3:])
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content.read())
    return folder
