"""A report in headless Chromium, opened from a folder that has been moved."""

import shutil
import time

import pytest

from tests.report.support import HOSTILE, SCORES, write_run

NAME = "<b onclick=x>$a^$ & 'b'"


@pytest.fixture
def page(video_run, browser, command, tmp_path):
    copy = shutil.copytree(video_run, tmp_path / "run")
    lines = [{"step": 1, "loss": 1.0, HOSTILE[1]: 2.0}]
    scores = SCORES | {"headline": HOSTILE[0], "x": {"student_$\\frac{$<a>": 1.0}}
    other = write_run(tmp_path / NAME, lines, scores=scores | {"x_error": scores["x"]})
    (other / "stopped").write_text(HOSTILE[1])
    command("report", copy, other, "--output", tmp_path / "written")
    shutil.rmtree(copy)
    moved = (tmp_path / "written").rename(tmp_path / "moved")
    browser.open(moved / "index.html")
    return moved


def test_clips_play_and_the_slider_changes_them(page, browser, video_run):
    def shown():
        browser.wait_for("[...document.images].every(e => e.complete && e.naturalWidth)")
        addresses = browser.each(".compared img", "e.getAttribute('src')")
        return browser.each("output")[0], [(page / name).read_bytes() for name in addresses]

    def stored(step):
        folder, sides = video_run / f"samples/versus-teacher-{step:06d}", ("teacher", "student")
        names = [f"{side}-{row}-{n}.webp" for row in range(3) for side in sides for n in range(2)]
        return [(folder / name).read_bytes() for name in names]

    label, clips = shown()
    assert label.startswith("Step 2") and clips == stored(2)
    assert len(browser.each(".tiles img[src$=webp]")) == 4
    browser.evaluate(
        "document.querySelector('.compared img').scrollIntoView({behavior: 'instant'})"
    )
    # Three frames in a loop, so the screen takes on at least three looks.
    looks, deadline = set(), time.monotonic() + 30
    while len(looks) < 3:
        assert time.monotonic() < deadline, "The clips do not play."
        looks.add(browser.call("Page.captureScreenshot")["data"])
    browser.evaluate("document.querySelector('input').focus()")
    browser.call("Input.dispatchKeyEvent", type="keyDown", key="Home", windowsVirtualKeyCode=36)
    label, clips = shown()
    assert label.startswith("Step 0") and clips == stored(0) != stored(2)


def test_hostile_text_stays_text_and_nothing_comes_from_a_network(page, browser):
    assert sorted(browser.each(".compared .caption")) == sorted(HOSTILE)
    assert browser.each("nav .run") == ["run", NAME]
    assert browser.each("#runs p")[-2:] == [HOSTILE[1], f"{HOSTILE[0]} (step 2)"]
    assert HOSTILE[0] in browser.each("#differing td")
    assert HOSTILE[1] in browser.each("figcaption")
    assert browser.evaluate("window.hacked") is None and len(browser.each("script")) == 1
    assert all(browser.each("img", "e.naturalWidth")) and not browser.seen(
        "Runtime.exceptionThrown"
    )
    addresses = [each["request"]["url"] for each in browser.seen("Network.requestWillBeSent")]
    assert len(addresses) > 20
    assert all(address.startswith((page.as_uri(), "data:")) for address in addresses)
