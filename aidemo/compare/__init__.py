"""Size, speed and quality of several versions of one model, side by side.

base = "HuggingFaceTB/SmolLM2-135M-Instruct"
print(compare(f"{base}:F16", f"{base}:Q8_0", f"{base}:Q4_0"))
"""

from aidemo.compare.comparison import Comparison
from aidemo.compare.quality import Difference, Result
from aidemo.compare.run import compare

__all__ = ["Comparison", "Difference", "Result", "compare"]
