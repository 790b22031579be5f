import re

import pytest

from aidemo.files.corpus import MAX_BYTES, calibration_text, evaluation_text

CHINESE = r"[\u4e00-\u9fff]"


def test_the_two_texts_share_no_run_of_seven_words_or_characters():
    def runs(text):
        words = re.findall(rf"{CHINESE}|[a-z0-9]+", text.lower())
        return {tuple(words[start : start + 7]) for start in range(len(words) - 6)}

    assert not runs(calibration_text()) & runs(evaluation_text())


@pytest.mark.parametrize("read", [calibration_text, evaluation_text])
def test_texts_are_long_enough_and_begin_with_both_languages(read, llm):
    ids = llm.tokenize(read().encode())
    assert len(ids) > 4096
    start = llm.detokenize(ids[:512]).decode(errors="ignore")
    assert 20 < len(re.findall(CHINESE, start)) < len(re.findall("[a-z]+", start))


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    (tmp_path / "mine.TXT").write_bytes("one\r\n\r\n你好\r\n".encode("utf-8-sig"))
    assert evaluation_text(tmp_path / "mine.TXT") == "one\n\n你好"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b" \n", "is empty"),
        ("你好".encode("gbk"), "not UTF-8"),
        ("hello".encode("utf-16-le"), "not UTF-8"),
        (b"a" * (MAX_BYTES + 1), "larger than 2 MiB"),
    ],
    ids=["blank", "gbk", "utf-16", "huge"],
)
def test_unusable_files_are_refused_by_name(tmp_path, content, message):
    (tmp_path / "mine.txt").write_bytes(content)
    with pytest.raises(ValueError, match=rf"mine\.txt.*{message}"):
        calibration_text(tmp_path / "mine.txt")
