"""The first lines of every lesson's set-up cell, which find and install aidemo itself.

They cannot live in the package, because they run before it is there. It goes in without its
dependencies: otherwise pip would compile a CPU llama.cpp before `aidemo.setup` could choose one.
"""

BOOTSTRAP = """\
import site
import subprocess
import sys
import tempfile
import zipfile
from glob import glob
from importlib import invalidate_caches, metadata
from pathlib import Path

SOURCE = ""
if not any(metadata.distributions(name="aidemo")):  # use a checkout, the course zip, or SOURCE
    places = [".", "..", "../..", "/content", "/content/drive/MyDrive", "/root/autodl-tmp"]
    places += ["/kaggle/input" + "/*" * depth for depth in range(1, 5)]
    found = [place for place in places[:3] if Path(place, "aidemo/course/setup.py").exists()]
    for name in ("aidemo-*.whl", "aidemo-course*.zip", "aidemo*/aidemo-*.whl"):
        found += [path for place in places for path in sorted(glob(f"{place}/{name}"))]
    source = found[0] if found else SOURCE
    if not source:
        raise FileNotFoundError("Upload aidemo-course.zip next to this notebook, or set SOURCE.")
    if Path(source).name.startswith("aidemo-course") and zipfile.is_zipfile(source):
        with zipfile.ZipFile(source) as bundle:
            wheel = next(name for name in bundle.namelist() if name.endswith(".whl"))
            source = bundle.extract(wheel, tempfile.mkdtemp())
    what = ["--editable", source] if Path(source).is_dir() else [source]
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", *what], check=True)
    site.main()  # these two lines let the running kernel see it
    invalidate_caches()

import aidemo
"""

# In the bundle, a cell of its own takes their place. Its first line is a title on Colab.
PACKED = """\
# @title aidemo {version}, packed into this lesson (课程自带的安装包)
import base64
import site
import subprocess
import sys
import tempfile
from importlib import invalidate_caches, metadata
from pathlib import Path

if "{version}" not in [found.version for found in metadata.distributions(name="aidemo")]:
    wheel = Path(tempfile.mkdtemp(), "{name}")
    wheel.write_bytes(base64.b64decode("{content}"))
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", wheel], check=True)
    site.main()  # these two lines let the running kernel see it
    invalidate_caches()"""


def own_lines(setup_cell: str) -> str:
    """What a lesson's set-up cell holds after the lines that all of them share."""
    lines = f"\n{setup_cell}".partition("\nimport aidemo\n")[2]
    if not lines:
        raise ValueError("A set-up cell needs the line `import aidemo` before its own lines.")
    return lines
