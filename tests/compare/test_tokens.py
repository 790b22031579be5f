import gguf
import numpy as np
import pytest

from aidemo.compare import (
    cut_windows,
    plan_rounds,
    read_vocabulary,
    shared_vocabulary_size,
    tokenize,
)
from aidemo.hub.llama_source import llama_source


def shared_size(folder, *vocabularies):
    paths = [folder / f"{number}.gguf" for number in range(len(vocabularies))]
    for path, tokens in zip(paths, vocabularies, strict=True):
        writer = gguf.GGUFWriter(path, "llama")
        writer.add_token_list(tokens)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
    return shared_vocabulary_size(paths, [path.name for path in paths], False)


def test_padding_rows_and_the_converters_spelling_are_no_difference(tmp_path):
    padded = ["a", "[PAD1]", "  ", "[PAD3]", "[PAD4]"]
    assert shared_size(tmp_path, padded, ["a", "[PAD1]", "▁▁"]) == 3


def test_a_folder_and_its_gguf_share_a_vocabulary(small_folder, small_gguf):
    assert read_vocabulary(small_folder) == read_vocabulary(small_gguf)


def test_qwens_real_padding_is_dropped():
    vocabulary = read_vocabulary(llama_source() / "models" / "ggml-vocab-qwen2.gguf")
    assert (len(vocabulary), vocabulary[-1]) == (151_646, "<|im_end|>")


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (["b", "a"], "token 0 is 'b', not 'a'"),
        (["a", "b", "[PAD]"], r"token 2 is '\[PAD\]', not None"),
        (["a"], "token 1 is None, not 'b'"),
    ],
)
def test_differences_are_named(tmp_path, other, message):
    with pytest.raises(ValueError, match=message):
        shared_size(tmp_path, ["a", "b"], other)


def test_windows_are_whole_and_start_with_the_models_first_token():
    assert cut_windows(range(10, 17), 3, None).tolist() == [[10, 11, 12], [13, 14, 15]]
    assert cut_windows(range(10, 17), 3, 1).tolist() == [[1, 11, 12], [1, 14, 15]]


def test_first_token_is_found_only_where_the_model_adds_one(small_gguf):
    assert tokenize(llama_source() / "models" / "ggml-vocab-llama-spm.gguf", "<s>Hi")[1] == 1
    ids, first = tokenize(small_gguf, "<|im_start|>Hi")
    assert first is None
    assert 1 not in ids, "text that looks like a control token must stay text"


@pytest.mark.parametrize("seed", range(20))
def test_rounds_cover_every_window_within_the_disk_limit(seed):
    random = np.random.default_rng(seed)
    windows = random.integers(1000, size=(random.integers(1, 200), 64))
    window_bytes, limit = 31 * 1000 * 4, int(random.integers(1, 5_000_000))
    rounds = plan_rounds(windows, 1000, limit)
    assert np.array_equal(np.concatenate(rounds), windows)
    assert max(map(len, rounds)) * window_bytes <= max(limit, window_bytes)
