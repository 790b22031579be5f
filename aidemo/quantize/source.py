"""Check that a folder is something to quantize, before any slow work starts."""

from pathlib import Path

from aidemo.checks import check_damage
from aidemo.checks.tokenizer import check_tokenizer
from aidemo.checks.weights import check_adapter, check_weights, is_adapter, packed_format
from aidemo.files.folder import Folder, read_folder

_START_OVER = "Quantizing twice adds the errors up: start from the original model."


def read_source(path: Path) -> Folder:
    """The model's folder, or an error that says why `path` cannot be quantized."""
    if path.is_file() or not (path / "config.json").exists() and any(path.glob("*.gguf")):
        fix = "Give the folder or repository that has config.json and the safetensors weights."
        cause = f"{path.name} is not a transformers model, and a GGUF is usually already quantized."
        raise ValueError(f"{cause} {fix} {_START_OVER}")
    folder = read_folder(path)
    if folder.quantization or packed_format(folder):
        raise ValueError(f"{path} is already quantized. {_START_OVER}")
    # transformers would fill missing weights with random numbers, and we would quantize those.
    findings = [check_adapter(folder)] if is_adapter(folder) else list(check_weights(folder))
    findings += [each for each in check_tokenizer(folder) if each.file not in folder.names]
    for finding in [*check_damage(folder), *findings]:
        if finding.severity == "error":
            raise ValueError(f"{path / finding.file}: {finding.message}\nFix: {finding.fix}")
    if not folder.config:
        raise ValueError(f"{path} has no config.json. `aidemo repair` takes one from its base.")
    return folder
