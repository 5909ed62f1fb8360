import pytest

from documented import PAGES, examples, run_page


@pytest.mark.parametrize("page", [page for page in PAGES if any(example[0] for example in examples(page))])
def test_examples_that_need_the_peers(page, tmp_path):
    run_page(page, tmp_path, with_peers=True)
