"""Guesses for the next tokens, copied from earlier in the prompt.

When the latest tokens also stand earlier in the text, what followed them there is likely to
follow again. The model checks a whole guess in one step. On a CPU that step costs three to
six plain ones almost whatever its length, so guesses are long, and made on good evidence only.
"""

SHORT_GUESS, LONG_GUESS = 15, 31
SHORTEST_MATCH, LONGEST_MATCH = 4, 16
NEARBY = 8


class Drafter:
    def __init__(self) -> None:
        self._text = ""  # one character for each token, so that str.find does the searching
        self._match = SHORTEST_MATCH  # grows with every miss, which is how it backs off
        self._length = SHORT_GUESS
        self._source: int | None = None  # where the text that is being copied goes on

    def guess(self, tokens: list[int], room: int) -> list[int]:
        self._text += "".join(map(chr, tokens[len(self._text) :]))
        start = self._find()
        if start is None or room < SHORTEST_MATCH:
            return []
        self._source = start
        return tokens[start : start + min(self._length, room)]

    def learn(self, guessed: int, accepted: int) -> None:
        self._length = LONG_GUESS if accepted == guessed else SHORT_GUESS
        if accepted >= SHORTEST_MATCH and self._source is not None:
            self._source += accepted
            self._match = max(self._match // 2, SHORTEST_MATCH)
        else:
            self._source = None
            self._match = min(self._match + 3, LONGEST_MATCH)

    def _find(self) -> int | None:
        """Where the latest tokens were continued before, if anywhere."""
        text = self._text
        if self._source is not None:
            # After a corrected word, a copy usually goes on close to where it left off.
            end = min(self._source + NEARBY, len(text) - 1)
            found = text.find(text[-2:], self._source - 1, end)
            if found >= 0:
                return found + 2
        found = text.rfind(text[-self._match :], 0, -1)
        return found + self._match if found >= 0 else None
