"""Steps in a child process: progress, failure and interruption."""

import os
import signal
import time

import pytest

from aidemo.runtime.child import run_step


def count_to_four():
    for done in range(1, 5):
        print(f"some log\n[{done:4}/{4:4}] blk.0.attn_q.weight")


def fail():
    print("noise\n" * 10_000)
    raise ValueError("the \x1b[31mreal\x07 reason")


def run_out_of_memory():
    os.kill(os.getpid(), signal.SIGKILL)


def work_for_ever(pid_file):
    with open(pid_file, "w") as file:
        file.write(str(os.getpid()))
    print("[1/2]")
    time.sleep(600)


def test_progress_is_read_from_the_log():
    log = [
        "[  68/ 272] blk.7.attn_q.weight - [576, 576]",
        "Writing:  45%|████     | 121M/269M",
        "INFO:hf-to-gguf:Loading model: [1/2]",
    ]
    seen = []
    run_step(print, seen.append, *log, sep="\n")
    assert seen == [0.25, 0.45]


def test_the_result_comes_back():
    assert run_step(sorted, print, {1, 2}, reverse=True) == [2, 1]


def test_the_log_becomes_progress_and_is_not_shown(capfd):
    seen = []
    run_step(count_to_four, seen.append)
    assert seen == [0.25, 0.5, 0.75, 1]
    assert capfd.readouterr() == ("", "")


def test_a_failure_gives_its_reason_alone():
    with pytest.raises(RuntimeError) as caught:
        run_step(fail, print)
    assert str(caught.value).startswith("ValueError: the real reason\n")
    assert "noise" not in str(caught.value)


def test_a_killed_child_is_blamed_on_memory():
    with pytest.raises(MemoryError, match="lack of memory"):
        run_step(run_out_of_memory, print)


def test_ctrl_c_ends_the_child(tmp_path):
    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_step(work_for_ever, interrupt, pid_file=tmp_path / "pid")
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)
