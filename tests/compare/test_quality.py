import math

import numpy as np
import pytest

from aidemo.compare.quality import Quality, Scores, scores, standard_error


def test_scores_of_a_case_worked_by_hand():
    quality = Quality()
    quality.add(np.log([0.25, 0.5, 0.25]), np.log([0.5, 0.25, 0.25]), next_token=0)
    quality.add(np.log([0.9, 0.05, 0.05]), np.log([0.5, 0.25, 0.25]), next_token=1)
    first, second = 0.25 * math.log(2), 0.5 * math.log(0.5 / 0.9) + 0.5 * math.log(5)
    assert quality.kl == pytest.approx([first, second])
    assert quality.perplexity == pytest.approx(math.sqrt(4 * 20))
    assert quality.top1 == [0, 1]


@pytest.mark.parametrize("seed", range(20))
def test_kl_is_never_negative_and_ignores_a_shift(seed):
    random = np.random.default_rng(seed)
    p, q = random.normal(size=(2, random.integers(2, 5000))) * 10 ** random.uniform(-1, 3)
    different, shifted = Quality(), Quality()
    different.add(q, p, 0)
    shifted.add(p + 1000, p, 0)
    assert 0 <= different.kl[0] < math.inf
    assert math.isfinite(different.perplexity)
    assert shifted.kl[0] == pytest.approx(0, abs=1e-9)


def related_scores(random, windows):
    """127 tokens a window with a true mean of 0. Each window has a difficulty of its own."""
    return (random.normal(0, 0.2, (windows, 1)) + random.normal(size=(windows, 127))).ravel()


@pytest.mark.parametrize("windows", [4, 10, 40])
def test_two_standard_errors_hold_the_truth_19_times_in_20(windows):
    random = np.random.default_rng(0)
    texts = [related_scores(random, windows) for _ in range(1000)]
    held = [abs(scores.mean()) < 2 * standard_error(scores, windows) for scores in texts]
    assert np.mean(held) == pytest.approx(0.95, abs=0.02)


def test_a_differences_error_is_calibrated_and_leaves_out_what_the_text_gives_to_both():
    random, held = np.random.default_rng(0), []
    for _ in range(500):
        text = 3 + related_scores(random, 4)
        a, b = (Quality(*[list(text + 0.1 * related_scores(random, 4))] * 3) for _ in range(2))
        found = Scores(**scores(a, 4, minus=b))
        held.append(
            [
                abs(found.kl) < 2 * found.kl_se,
                abs(found.perplexity) < 2 * found.perplexity_se,
                found.kl_se < standard_error(a.kl, 4) / 2,
            ]
        )
    assert np.mean(held, axis=0) == pytest.approx([0.95] * 3, abs=0.03)
