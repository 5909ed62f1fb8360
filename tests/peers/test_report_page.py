"""The report in Chromium, from marking episodes by mouse and keyboard to the cleaned copy."""

import os
import shutil

import h5py
import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

import rlstats
from builders import write_act, write_d4rl, write_hdf5
from reporting.pages import MARKUP, demonstrations, write_awkward
from support import BIN, PATIENCE, SAMPLE_DATA, run

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def visit(browser, tmp_path):
    """Writes a report and opens it. A test fails if the page asks for anything or meets an error."""
    contexts, troubles, report = [], [], tmp_path / "report.html"

    def visit(dataset, view="", options=None, **device):
        rlstats.report(dataset, report, force=True, **options or {})
        contexts.append(browser.new_context(**{"viewport": {"width": 1440, "height": 900}} | device))
        page = contexts[-1].new_page()
        page.set_default_timeout(1000 * PATIENCE / 10)
        page.on(
            "request",
            lambda r: r.url.startswith((report.as_uri(), "data:", "blob:")) or troubles.append(r.url),
        )
        page.on("console", lambda message: message.type == "error" and troubles.append(message.text))
        page.on("pageerror", troubles.append)
        page.goto(f"{report.as_uri()}#{view}")
        page.wait_for_selector("body[data-ready]")
        return page

    yield visit
    for context in contexts:
        context.close()
    assert troubles == []


def clean_up(page, folder):
    """Save the lists, and run the command that the page shows."""
    page.get_by_role("link", name="Clean up").click()
    for button in page.locator("[id^=save-]:enabled").all():
        with page.expect_download() as download:
            button.click()
        download.value.save_as(folder / download.value.suggested_filename)
    path = f"{BIN}{os.pathsep}{os.environ['PATH']}"
    run(["bash", "-ec", page.inner_text("#command")], cwd=folder, env={"PATH": path})


def actions_in(path):
    return [next(values for name, values in one.items() if "action" in name) for one in rlstats.open(path)]


def assert_holds(path, expected):
    found = actions_in(path)
    assert [len(one) for one in found] == [len(one) for one in expected]
    np.testing.assert_array_equal(np.concatenate(found), np.concatenate(expected))


def listed(page):
    return [int(number) for number in page.locator("#table .which b").all_inner_texts()]


def test_by_mouse_to_the_cleaned_copy(visit, tmp_path):
    episodes = demonstrations()
    episodes[7]["actions"][20, 1] = np.nan
    folder = write_act(tmp_path / "robot", episodes)
    (folder / "episode_2.hdf5").unlink()  # So numbers and positions differ.
    page = visit(folder)
    page.locator(".suspects a").first.click()
    expect(page.locator("#episode-title")).to_have_text("Episode 7")
    page.get_by_role("button", name="Drop", exact=True).click()
    page.get_by_label("Drop episode 10").check()

    page.get_by_role("cell", name="episode_4.hdf5").click()
    expect(page.locator("#episode-title")).to_have_text("Episode 4")
    box, last = page.locator("#plots .overlay").first.bounding_box(), len(episodes[4]["actions"]) - 1
    page.mouse.move(box["x"] + box["width"] * 10 / last, box["y"] + 20)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * 39 / last, box["y"] + 20, steps=3)
    page.mouse.up()
    assert float(page.locator(".value").first.inner_text()) == pytest.approx(
        episodes[4]["observations"][39, 0], abs=2e-4
    )

    page.reload()
    clean_up(page, tmp_path)
    kept = [
        e["actions"][10:40] if i == 4 else e["actions"] for i, e in enumerate(episodes) if i not in (2, 7, 10)
    ]
    assert_holds(tmp_path / "robot-clean", kept)
    expect(page.locator("#outcome")).to_contain_text(
        f"9 of the 11 episodes in this report, and {sum(map(len, kept))} of"
    )


def test_by_keyboard_within_what_the_options_chose(visit, tmp_path):
    episodes, options = demonstrations(), {"episodes": "2:9", "keep_steps": {4: (5, 50), 6: (1, 30)}}
    page = visit(write_d4rl(tmp_path / "d.hdf5", episodes), options=options)
    page.keyboard.press("/")
    page.keyboard.type("3\n")
    expect(page.locator("#episode-title")).to_have_text("Episode 3")
    for key in ("x", "/", "Backspace", "Escape", "ArrowDown", "Home", "Shift+ArrowRight", "ArrowRight", "i"):
        page.keyboard.press(key)
    for key in ("j", "End", "Shift+ArrowLeft", "o", "k", "k", "k", "x", "x", "4"):
        page.keyboard.press(key)
    expect(page.locator("#command")).to_be_visible()
    clean_up(page, tmp_path)
    ranges = {
        2: slice(None),
        4: slice(16, 50),
        5: slice(-10),
        6: slice(1, 30),
        7: slice(None),
        8: slice(None),
    }
    assert_holds(tmp_path / "d-clean.hdf5", [episodes[i]["actions"][steps] for i, steps in ranges.items()])


def test_names_stay_text_in_the_page_and_in_the_shell(visit, tmp_path):
    folder = write_awkward(tmp_path)
    page = visit(folder, "episodes/2")
    expect(page.locator("#plots .panel b").last).to_have_text(MARKUP)
    page.wait_for_selector("#plots svg")
    page.keyboard.press("x")
    page.keyboard.press("3")
    page.wait_for_selector("#histograms svg")
    clean_up(page, tmp_path)
    assert page.title() != "run" and not page.locator("img").count() and not (tmp_path / "run").exists()
    assert_holds(next(tmp_path.glob("*-clean")), [one for i, one in enumerate(actions_in(folder)) if i != 2])


def test_the_table_sorts_filters_and_holds_every_episode(visit, tmp_path):
    random, rows = np.random.default_rng(0), 2000 * 5
    arrays = {name: random.normal(size=(rows, 2)) for name in ("observations", "actions")}
    arrays |= {"rewards": random.normal(size=rows), "terminals": np.arange(rows) % 5 == 4}
    arrays["actions"][5 * 1234] = np.nan
    page = visit(write_hdf5(tmp_path / "d.hdf5", arrays), "episodes")
    assert listed(page)[0] == 1234
    page.get_by_role("button", name="Return").click()
    ascending = np.argsort(arrays["rewards"].reshape(-1, 5).sum(axis=1)).tolist()
    assert listed(page)[:20] == ascending[:20]
    page.locator("#scroller").evaluate("one => one.scrollTop = one.scrollHeight")
    expect(page.locator("#table .which b").last).to_have_text(str(ascending[-1]))
    page.get_by_label("Filter episodes").fill("199")
    assert listed(page) == [number for number in ascending if "199" in str(number)]
    page.get_by_role("button", name="Drop these").click()
    page.get_by_label("Filter episodes").fill("")
    page.locator("label", has_text="Marked").click()
    expect(page.locator("#shown-count")).to_have_text("12 of 2,000 episodes")
    unplotted = next(n for n in range(2000) if not page.locator(f"#detail-{n}").count())
    page.goto(f"{page.url}/{unplotted}")
    expect(page.locator("#no-detail")).to_contain_text(f"--episodes {unplotted}")


def test_frames_follow_the_cursor(visit, tmp_path):
    folder = write_act(tmp_path / "robot", demonstrations(3))
    with h5py.File(folder / "episode_0.hdf5", "a") as file:
        file["observations/images/top"][:] = 4 * np.arange(60)[:, None, None, None]
    page = visit(folder, "episodes/0")

    def brightness():
        from PIL import Image

        page.locator("#cameras .frame").screenshot(path=tmp_path / "frame.png")
        return np.median(Image.open(tmp_path / "frame.png").convert("L"))

    for step in (0, 17, 59):
        page.get_by_label("Step", exact=True).fill(str(step))
        assert brightness() == pytest.approx(4 * step, abs=2)
    page.keyboard.press("Space")
    expect(page.locator("#play")).to_have_text("Pause")
    expect(page.locator("#clock")).not_to_have_text("Step 59")


def test_flagged_steps_are_marked_and_idle_ones_trimmed(visit):
    suspect = next(one for one in rlstats.check(SAMPLE_DATA / "arm").suspects if "idle" in one.reasons)
    (start, stop), page = suspect.steps[0], visit(SAMPLE_DATA / "arm", f"episodes/{suspect.episode}")
    whole, flag = (page.locator(f"#plots {name}").first.bounding_box() for name in (".overlay", ".flag"))
    assert start == 0 and flag["width"] / whole["width"] == pytest.approx(stop / 104, abs=0.01)
    page.get_by_role("button", name="Trim idle").click()
    expect(page.get_by_label("First step to keep")).to_have_value(str(stop))


def test_on_a_phone_in_the_dark(visit):
    device = {"viewport": {"width": 360, "height": 740}, "has_touch": True, "color_scheme": "dark"}
    page = visit(SAMPLE_DATA / "arm", **device)
    for view in ("Distributions", "Clean up", "Overview", "Episodes"):
        page.get_by_role("link", name=view, exact=True).tap()
        expect(page.get_by_role("region", name=view)).to_be_visible()
        assert page.locator("body, .view").evaluate_all("all => all.every(one => one.scrollWidth <= 360)")
    page.get_by_role("cell", name="episode_5.hdf5").tap()
    page.wait_for_selector("#plots svg")
    page.get_by_role("button", name="Drop", exact=True).tap()
    page.get_by_label("Back to the list").tap()
    expect(page.get_by_label("Drop episode 5")).to_be_checked()
    expect(page.locator("body")).to_have_css("background-color", "rgb(13, 15, 19)")
    page.get_by_label("Switch between light and dark").tap()
    expect(page.locator("body")).to_have_css("background-color", "rgb(245, 246, 248)")
