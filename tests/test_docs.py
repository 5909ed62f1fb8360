import re

import pytest

from documented import PAGES, examples, missing_lines, refreshed, run_page
from support import ROOT


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)])
def test_examples_run(page, tmp_path):
    run_page(page, tmp_path, with_peers=False)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", (ROOT / page).read_text())
    assert [target for target in targets if not ((ROOT / page).parent / target).exists()] == []


PRINTED = ["heading", "a  1", "b  22", "fit: 9 kB in 0.1 s (90 kB/s)", "took 3 ms", "Wrote x"]


@pytest.mark.parametrize(
    ("shown", "missing"),
    [
        ("heading\n...\ntook ... ms\nWrote x\n", []),
        ("a  1\nb  2\n", ["b  2"]),
        ("Wrote x\nheading\n", ["heading"]),
        ("a  1\na  1\n", ["a  1"]),
    ],
)
def test_stale_output_is_noticed(shown, missing):
    assert missing_lines(shown, PRINTED) == missing


@pytest.mark.parametrize(
    ("shown", "expected"),
    [
        ("", "heading\na  1\nb  22\ntook 3 ms\nWrote x\n"),
        ("...\na  1\nb  2\n...\n", "...\na  1\nb  22\n...\n"),
        ("headings\n...\ntook ... ms\nWrote y\n", "heading\n...\ntook ... ms\nWrote x\n"),
    ],
)
def test_a_refresh_leaves_out_what_the_page_left_out(shown, expected):
    assert refreshed(shown, PRINTED) == expected
