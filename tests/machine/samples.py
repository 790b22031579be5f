"""Described machines, and wheels to install."""

import zipfile
from dataclasses import replace
from importlib import metadata

from aidemo.machine.facts import read_machine
from aidemo.machine.platforms import DATA


def machine(name, **changes):
    return replace(read_machine(DATA / "machines" / f"{name}.json"), **changes)


def without_mtmd(recipe):
    return replace(recipe, flags=(*recipe.flags, "-DLLAVA_BUILD=OFF"))


def tiny_wheel(folder, code="", name="llama_cpp_python", version="0.3.38", requires=()):
    """A wheel that holds one module, whose text is `code`."""
    folder.mkdir(parents=True, exist_ok=True)
    path, info = folder / f"{name}-{version}-py3-none-any.whl", f"{name}-{version}.dist-info"
    fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    fields += [f"Requires-Dist: {each}" for each in requires]
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(f"{name.removesuffix('_python')}/__init__.py", code)
        wheel.writestr(f"{info}/METADATA", "\n".join(fields) + "\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")
        files = [*wheel.namelist(), f"{info}/RECORD"]
        wheel.writestr(f"{info}/RECORD", "".join(f"{file},,\n" for file in files))
    return path


def real_wheel(folder):
    """The installed llama-cpp-python packed up again: a real build, without compiling one."""
    package = metadata.distribution("llama-cpp-python")
    tag = package.read_text("WHEEL").partition("Tag: ")[2].split()[0]
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"llama_cpp_python-{package.version}-{tag}.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for file in package.files:
            if file.parts[0].startswith("llama_cpp") and file.suffix != ".pyc":
                wheel.write(file.locate(), file)
    return path


# The one call for which llama.cpp's CUDA library needs GLIBCXX_3.4.30.
WAITS = """#include <condition_variable>
void waits(std::condition_variable& signal, std::unique_lock<std::mutex>& lock) {
    signal.wait(lock);
}
"""
