"""However a generated dataset is stored, its report plots the actions of each episode."""

import numpy as np
import pytest

from laws.test_laws import SEEDS, Case
from reporting.pages import report_on, unpack


@pytest.mark.parametrize("seed", SEEDS[::12])
def test_a_report_plots_each_episode(seed, tmp_path, cache_home):
    case = Case(seed, tmp_path)
    report_on(case.path, tmp_path)  # Open questions are shown, and stop nothing.
    page = report_on(case.told(), tmp_path)
    assert len(page.data["episodes"]) == len(case.episodes)
    for row, episode in enumerate(case.episodes):
        expected = episode["actions"].reshape(len(episode["actions"]), -1).astype(float)
        found = np.transpose([unpack(curve) for curve in page.curves(row, case.fields["actions"])["columns"]])
        np.testing.assert_allclose(found, expected, atol=np.ptp(expected) / 60_000)
