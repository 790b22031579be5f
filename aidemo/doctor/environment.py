"""`aidemo doctor` with no model: whether this machine and its packages can run one."""

from collections.abc import Iterator

from aidemo.checks import Finding
from aidemo.doctor.report import Report
from aidemo.hub.download import chosen_hub
from aidemo.machine import extras
from aidemo.machine.facts import Machine, describe
from aidemo.machine.install.plan import fits
from aidemo.machine.resources import GIB
from aidemo.wording import size


def check_environment() -> Report:
    machine = describe()
    findings = list(check_machine(machine))
    for extra, models in {"transformers": "Safetensors", "quantize": "GPTQ and AWQ"}.items():
        try:
            extras.require(extra)
        except extras.MissingExtraError as error:
            # An extra is optional. One that is here in an unsupported version is a trap.
            unmet = extras.unmet(extras.requirements(extra))
            stale = any(extras.installed_version(each.name) for each in unmet)
            message = f"{models} models cannot run. {error.cause}"
            findings.append(Finding("warning" if stale else "info", extra, message, error.fix))
            break
    try:
        chosen_hub()
    except ValueError as error:
        findings.append(Finding("error", "AIDEMO_HUB", str(error), "unset AIDEMO_HUB"))
    return Report("This environment", findings, str(machine).splitlines())


def check_machine(machine: Machine) -> Iterator[Finding]:
    engine, supported = machine.engine, extras.supported_engine()
    if not engine.works:
        yield Finding("error", extras.ENGINE, f"It is {engine}.", "aidemo install")
    elif not supported.accepts(engine.version):
        message = f"Version {engine.version} is installed, and aidemo needs {supported.versions}."
        yield Finding("error", extras.ENGINE, message, "aidemo install")
    elif not fits(machine):
        message = f"It is {engine}, so the {machine.gpus[0].name} stays idle."
        yield Finding("warning", extras.ENGINE, message, "aidemo install")
    if machine.memory_bytes < GIB:
        message = f"Only {size(machine.memory_bytes)} is free, so a load may be killed."
        yield Finding("warning", "memory", message, "Shut down other notebooks' kernels.")
    if machine.disk_bytes < 2 * GIB:
        message = f"Only {size(machine.disk_bytes)} is free, and a full disk cuts files short."
        fix = "export AIDEMO_HOME=/larger/disk/aidemo HF_HOME=/larger/disk/huggingface"
        yield Finding("warning", machine.cache, message, fix)
