"""Exercises that check themselves, and never stop Run all."""

from collections.abc import Callable
from typing import Literal

Verdict = Literal["passed", "not yet", "unanswered"]
Check = Callable[[], object]


def exercise(*, hint: str, hint_zh: str) -> Callable[[Check], Verdict]:
    """Run the decorated check now and print how it went. Its name then holds the verdict.

    An answer that still raises NotImplementedError is unanswered, not wrong.
    Both hints are shown, because the two editions share their code and stored outputs.
    """

    def run(check: Check) -> Verdict:
        hints = f"Hint: {hint}\n提示：{hint_zh}"
        try:
            check()
        except NotImplementedError:
            print(f"Unanswered (未作答): write your answer above, then run both cells.\n{hints}")
            return "unanswered"
        except Exception as error:
            kind = "" if isinstance(error, AssertionError) else f"{type(error).__name__}: "
            reason = f"{kind}{error}" or "the result is not the expected one"
            print(f"Not yet (还不对): {reason}\n{hints}")
            return "not yet"
        print("Passed (通过).")
        return "passed"

    return run
