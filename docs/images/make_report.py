"""Take report.png of the report on the sample robot. Run it from the repository's root, with Playwright."""

from __future__ import annotations

import shutil
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

import rlstats

with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
    report, picture = Path(folder, "report.html"), Path(folder, "report.png")
    rlstats.report("sample_data/arm", report)
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
    size = {"width": 1440, "height": 700}
    page = browser.new_page(viewport=size, device_scale_factor=1.25, color_scheme="dark")
    page.goto(f"{report.as_uri()}#episodes/3")
    page.get_by_label("Drop episode 7").check()
    page.get_by_label("Drop episode 16").check()
    page.mouse.move(0, 0)
    page.get_by_label("Step", exact=True).fill("72")
    page.get_by_label("Step", exact=True).blur()
    page.wait_for_function(
        "() => [...document.querySelectorAll('.canvas')].every(one => one.querySelector('svg'))"
    )
    page.screenshot(path=picture)
    Image.open(picture).save("docs/images/report.png", optimize=True)
