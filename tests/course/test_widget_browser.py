"""The chat panel in real JupyterLab, driven through headless Chromium."""

import json
import re
import secrets
import shutil
import sys
from contextlib import contextmanager

import pytest

from tests.chat.serving import free_port, listening

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="no chromium on PATH")]

PATIENCE_MS = 240_000
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
CELL = """\
import time, aidemo
from aidemo.course.widget import ChatPanel
class Paced(aidemo.ChatSession):  # or a fast machine would finish before Stop is clicked
    def events(self, text, **options):
        for piece in super().events(text, **options):
            time.sleep(0.1)
            yield piece
chat = Paced(aidemo.load({model!r}, n_ctx=2048), temperature=0)
for n in range({exchanges}):
    chat.add_message("user", f"Question {{n}}")
    chat.add_message("assistant", f"Answer {{n}}")
ChatPanel(chat)"""


@contextmanager
def notebook_page(folder, source):
    """A browser page with a notebook of this one cell, which has been told to run."""
    import nbformat
    from playwright.sync_api import sync_playwright

    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    cells = [nbformat.v4.new_code_cell(source)]
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), folder / "panel.ipynb")
    port, token = free_port(), secrets.token_hex()
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root"]
    command += ["--ip=127.0.0.1", f"--port={port}", f"--ServerApp.root_dir={folder}"]
    command += ["--LabApp.news_url=None", "--LabApp.extension_manager=readonly"]
    command += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    private = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    env = {"JUPYTER_TOKEN": token, **{name: str(folder / name.lower()) for name in private}}
    with listening(command, port, env), sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)
        page = browser.new_page(viewport={"width": 1200, "height": 1100})
        page.set_default_timeout(PATIENCE_MS)
        page.goto(f"http://127.0.0.1:{port}/lab/tree/panel.ipynb?token={token}")
        page.get_by_text(re.compile(r"\| Idle")).wait_for()
        page.locator(".jp-Notebook .cm-content").first.click()
        page.keyboard.press("Control+Enter")
        yield page
        browser.close()


def test_type_stream_stop_and_send_again(small_gguf, tmp_path):
    from playwright.sync_api import expect

    expect.set_options(timeout=PATIENCE_MS)
    with notebook_page(tmp_path, CELL.format(model=str(small_gguf), exchanges=200)) as page:
        box = page.get_by_placeholder("Type a message")
        questions, answer = page.locator(".aidemo-question"), page.locator(".aidemo-answer").last

        def button(name):
            return page.locator(f".widget-button:text-is('{name}')")

        expect(questions).to_have_count(200)
        expect(questions.last).to_be_in_viewport()
        button("Clear").click()
        expect(questions).to_have_count(0)

        box.press_sequentially("Write a very long story about a dragon.")
        box.press("Enter")
        expect(answer).to_have_text(re.compile(r"\w+ \w+.*▌", re.S))
        expect(answer).not_to_have_text(answer.inner_text())
        button("Stop").click()
        expect(page.get_by_text("Stopped.", exact=True)).to_be_visible()
        expect(page.get_by_text(re.compile(r"of 2,048 tokens .* tokens/s"))).to_be_visible()
        expect(box).to_have_value("")

        page.get_by_text("Settings", exact=True).last.click()
        page.get_by_label("max_tokens").fill("5")

        # What Chromium does when Enter picks a word: a key down with code 229, then the text.
        box.click()
        keyboard = page.context.new_cdp_session(page)
        keyboard.send(
            "Input.imeSetComposition", {"text": "ni", "selectionStart": 2, "selectionEnd": 2}
        )
        enter = {"key": "Enter", "code": "Enter", "windowsVirtualKeyCode": 229}
        keyboard.send("Input.dispatchKeyEvent", {"type": "rawKeyDown", **enter})
        keyboard.send("Input.insertText", {"text": "你好"})
        keyboard.send("Input.dispatchKeyEvent", {"type": "keyUp", **enter})
        button("Save").click()  # leaves the box, which must not send either
        expect(page.get_by_text("Saved to")).to_be_visible()
        expect(box).to_have_value("你好")
        expect(questions).to_have_count(1)

        box.press("End")
        box.press_sequentially(" <img src=x>")
        box.press("Enter")
        expect(questions.last).to_have_text("你好 <img src=x>")
        expect(page.get_by_text("The reply was cut short")).to_be_visible()
        assert page.locator(".aidemo-log img").count() == 0

        too_long = "word " * 3000 + "end"
        box.fill(too_long)
        button("Send").click()
        expect(page.locator(".aidemo-error")).to_contain_text("2048")
        expect(box).to_have_value(too_long)
        expect(questions).to_have_count(2)

    (saved,) = tmp_path.glob("chat-*.json")
    question, partial = json.loads(saved.read_bytes())["messages"]
    assert question["content"] == "Write a very long story about a dragon." and partial["content"]
