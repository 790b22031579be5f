"""Safetensors to GGUF: llama.cpp's own converter, then llama.cpp's own quantizer."""

import ctypes
import os
from pathlib import Path

from aidemo.files.atomic import building
from aidemo.hub.llama_source import llama_source
from aidemo.hub.names import spelling
from aidemo.hub.sources import model_name
from aidemo.machine.engine import import_llama_cpp
from aidemo.machine.extras import require
from aidemo.machine.resources import usable_cpus
from aidemo.quantize.converter import convert
from aidemo.quantize.source import read_source
from aidemo.runtime.child import progress_bar, run_step
from aidemo.wording import FixableError, say

FLOAT_TYPES = ("F32", "F16", "BF16")  # The converter writes these itself.
TYPES = (
    *FLOAT_TYPES,
    *("Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q5_1", "Q5_0"),
    *("Q4_K_M", "Q4_K_S", "Q4_1", "Q4_0", "IQ4_NL", "IQ4_XS", "MXFP4_MOE"),
    *("Q3_K_L", "Q3_K_M", "Q3_K_S", "IQ3_M", "IQ3_S"),
    *("Q2_K", "Q2_0", "Q1_0", "TQ2_0", "TQ1_0"),
)
_NEED_IMATRIX = "IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ2_M IQ3_XXS IQ3_XS Q2_K_S"


def gguf_type(name: str) -> str:
    """llama.cpp's spelling of a type that can be made here."""
    for quant in TYPES:
        if spelling(quant) == spelling(name):
            return quant
    needs_imatrix = spelling(name) in map(spelling, _NEED_IMATRIX.split())
    problem = "needs an importance matrix" if needs_imatrix else "is not a GGUF type"
    raise ValueError(
        f"{name!r} {problem}. These can be made: {', '.join(TYPES)}. "
        "`aidemo quantize` also makes gptq, awq or rtn."
    )


def make_gguf(folder: Path, out: Path, quant: str, *, trust_remote_code: bool = False) -> Path:
    """Write the transformers model in `folder` as the GGUF file `out`, whole or not at all."""
    quant = gguf_type(quant)
    read_source(folder)
    require("transformers")
    converter = llama_source() / "convert_hf_to_gguf.py"
    one_step = quant in FLOAT_TYPES
    name = model_name(folder)
    with progress_bar(f"Making {quant} from {name}") as show, building(out) as unfinished:
        converted = unfinished.with_name("unquantized.part")
        command = [converter.absolute(), folder.absolute(), f"--outfile={converted}"]
        command += [f"--outtype={quant.lower() if one_step else 'auto'}", f"--model-name={name}"]
        share = 1 if one_step else 0.5
        run_step(convert, lambda done: show(done * share), argv=command, trust=trust_remote_code)
        if one_step:
            converted.replace(unfinished)
        else:
            files = {"source": converted, "out": unfinished}
            run_step(_quantize, lambda done: show(0.5 + done / 2), quant=quant, **files)
    return out


def make_projector(folder: Path, out: Path, *, trust_remote_code: bool = False) -> None:
    """Write a vision model's projector as `out`. Without one, it still serves for text."""
    try:
        require("transformers")
        command = [llama_source() / "convert_hf_to_gguf.py", folder.absolute(), "--mmproj"]
        with progress_bar("Making its projector for images") as show, building(out) as made:
            command += ["--outtype=q8_0", f"--outfile={made}"]
            run_step(convert, show, argv=command, trust=trust_remote_code)
    except FixableError as error:
        say(f"It will not see images, because its projector could not be made: {error.cause}")


def _quantize(source: str, out: str, quant: str) -> None:
    llama_cpp = import_llama_cpp()
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{quant}")
    params.nthread = usable_cpus()
    if llama_cpp.llama_model_quantize(os.fsencode(source), os.fsencode(out), ctypes.byref(params)):
        raise RuntimeError(f"llama.cpp could not make {quant}.")
