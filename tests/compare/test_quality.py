import math

import numpy as np
import pytest

from aidemo.compare.comparison import Scores
from aidemo.compare.measure import score_token, scores, standard_error, token_samples


def test_scores_of_a_case_worked_by_hand():
    rows = [
        score_token(np.log([0.25, 0.5, 0.25]), np.log([0.5, 0.25, 0.25]), next_token=0),
        score_token(np.log([0.9, 0.05, 0.05]), np.log([0.5, 0.25, 0.25]), next_token=1),
    ]
    perplexity, kl, top1 = token_samples(rows)
    first, second = 0.25 * math.log(2), 0.5 * math.log(0.5 / 0.9) + 0.5 * math.log(5)
    assert kl == pytest.approx([first, second])
    assert perplexity.mean() == pytest.approx(math.sqrt(4 * 20))
    assert top1.tolist() == [0, 1]


def test_a_ruined_models_scores_stay_finite():
    samples = token_samples([[1000.0 * n, 1, 0] for n in range(8)])
    assert all(map(math.isfinite, scores(samples, 4).values()))


@pytest.mark.parametrize("seed", range(20))
def test_kl_is_never_negative_and_ignores_a_shift(seed):
    random = np.random.default_rng(seed)
    p, q = random.normal(size=(2, random.integers(2, 5000))) * 10 ** random.uniform(-1, 3)
    perplexity, kl, _ = token_samples([score_token(q, p, 0), score_token(p + 1000, p, 0)])
    assert 0 <= kl[0] < math.inf
    assert math.isfinite(perplexity.mean())
    assert kl[1] == pytest.approx(0, abs=1e-9)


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
        models = [text + 0.1 * related_scores(random, 4) for _ in range(2)]
        a, b = (token_samples(np.transpose([model] * 3)) for model in models)
        found = Scores(**scores(a - b, 4))
        held.append(
            [
                abs(found.kl) < 2 * found.kl_se,
                abs(found.perplexity) < 2 * found.perplexity_se,
                found.kl_se < scores(a, 4)["kl_se"] / 2,
            ]
        )
    assert np.mean(held, axis=0) == pytest.approx([0.95] * 3, abs=0.03)
