"""Say why a model will not load or talks nonsense, and repair it.

report = diagnose("my-fine-tune", run=True, base="HuggingFaceTB/SmolLM2-135M-Instruct")
repair("my-fine-tune", "HuggingFaceTB/SmolLM2-135M-Instruct", "my-fine-tune-repaired")
"""

from aidemo.checks.finding import Finding, Report
from aidemo.doctor.examine import diagnose
from aidemo.doctor.rebuild import repair

__all__ = ["Finding", "Report", "diagnose", "repair"]
