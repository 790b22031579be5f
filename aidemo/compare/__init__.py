"""Size, speed and quality of several versions of one model, side by side.

    base = "HuggingFaceTB/SmolLM2-135M-Instruct"
    print(compare(f"{base}:F16", f"{base}:Q8_0", f"{base}:Q4_0"))

`tokens` chooses what every model reads, `measure` runs one model through `engines`, `quality`
turns its logits into scores, `run` takes the models in turn, and `report` shows the result.
"""

from aidemo.compare.report import Comparison, Difference, Result
from aidemo.compare.run import compare

__all__ = ["Comparison", "Difference", "Result", "compare"]
