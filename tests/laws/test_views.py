"""Whatever is chosen of a generated dataset, each command gives what the model gives for the cut episodes."""

import numpy as np
import pytest

import rlstats
from laws import generator, model
from laws.test_laws import GAMMA, SEEDS, Case, assert_served, assert_statistics
from rlstats.tuning import TUNING

REST = 10


def with_rests(episode):
    """Let a long episode rest at both ends. Its flags stay as they are."""
    if model.steps(episode) >= 2 * REST + 4:
        for name, spare in (("observations", 1), ("actions", 0)):
            values = episode[name]
            values[:REST], values[-REST - spare :] = values[0], values[-1]
        episode["rewards"][:REST] = episode["rewards"][-REST:] = 0
    return episode


class View(Case):
    """A dataset with some options, and the episodes that those should leave."""

    def __init__(self, seed, folder, has_rests):
        super().__init__(seed, folder)
        lengths = list(map(model.steps, self.episodes))
        self.chosen = self.some_episodes()
        self.kept = {n: (0, steps) for n, steps in enumerate(lengths)}
        cuts = {
            n: tuple(sorted(self.random.choice(lengths[n] + 1, 2, replace=False).tolist()))
            for n in self.some_episodes()
            if lengths[n] < 2 * REST + 4 or self.random.random() < 0.3
        }
        self.options = {"episodes": self.chosen, "keep_steps": cuts, "trim_idle": True}
        self.kept |= cuts
        self.is_cut_short = {n for n, (_, stop) in cuts.items() if stop < lengths[n]}
        for n, found in enumerate(self.told().select(trim_idle=True)):
            moves = found.first_step, found.first_step + found.steps
            if not has_rests or lengths[n] < 2 * REST + 4 or found[self.fields["actions"]].dtype.kind != "f":
                assert moves == (0, lengths[n])
            elif self.drawn.convention.endings != "goal":
                assert moves == (REST - 1, lengths[n] - REST + 1)
            self.kept[n] = max(moves[0], self.kept[n][0]), min(moves[1], self.kept[n][1])
        self.chosen = [n for n in self.chosen if self.kept[n][0] < self.kept[n][1]]
        self.cut = list(map(self.cut_episode, self.chosen))

    def cut_episode(self, number):
        episode, (first, stop) = self.episodes[number], self.kept[number]
        cut = {name: episode[name][first:stop].copy() for name in ("actions", "rewards", "terminals")}
        if number not in self.is_cut_short:
            cut["terminals"][-1] = episode["terminals"][-1]
        return cut | {"observations": episode["observations"][first : stop + 1]}

    def rows(self):
        """The numbers that the kept steps have in the whole dataset."""
        starts = np.cumsum([0, *map(model.steps, self.episodes)])
        return np.concatenate([starts[n] + np.arange(*self.kept[n]) for n in self.chosen])


# The first third of the seeds has each convention.
@pytest.fixture(params=SEEDS[: len(SEEDS) // 3 + 1])
def view(request, tmp_path, cache_home, monkeypatch):
    for name, size in generator.draw_tuning(np.random.default_rng([request.param, 2])).items():
        monkeypatch.setattr(TUNING, name, size)
    draw = generator.draw_episode
    # Where the last row is repeated as padding, a rest without noise cannot be told from that.
    if has_rests := generator.draw(request.param).truth.get("padding") != "repeats":
        monkeypatch.setattr(generator, "draw_episode", lambda *arguments: with_rests(draw(*arguments)))
    return View(request.param, tmp_path, has_rests)


def test_every_command_sees_the_cut_episodes(view):
    if not view.chosen:
        with pytest.raises(rlstats.RlstatsError, match="no episodes"):
            view.fit(view.told(), **view.options)
        return
    selected, action = view.told().select(**view.options), view.fields["actions"]
    stats = view.fit(view.told(), **view.options)
    for name, stored in view.fields.items():
        if np.isfinite(expected := view.stored_rows(name, view.cut)).any():
            assert_statistics(stats[stored], expected)
        found = np.concatenate([episode[stored] for episode in selected])
        np.testing.assert_array_equal(found.reshape(expected.shape), expected)
    assert_statistics(stats.episodes["length"], list(map(model.steps, view.cut)))
    if "rewards" in view.fields:
        assert_statistics(stats.episodes["return"], model.returns(view.cut))
        assert_statistics(stats.episodes["discounted_return"], model.running_returns(view.cut, GAMMA))

    shards = [view.fit(selected, keys=action, horizon=3, shard=(n, 2)) for n in (0, 1)]
    assert_statistics(rlstats.merge(shards)[action], model.action_chunks(view.cut, 3))

    with rlstats.build_index(selected, view.folder / "index", by="uniform") as index:
        np.testing.assert_array_equal(np.flatnonzero(index.probabilities()), view.rows())
        actions = model.rows(view.episodes, "actions", False)
        np.testing.assert_array_equal(index.reader(action)[view.rows()][action], actions[view.rows()])
        if expected := model.epoch(view.cut, view.has_final, None, 2, GAMMA):
            expected["rows"] = view.rows()[expected["rows"]]
            names = {stored: name for name, stored in view.fields.items()}
            names[f"next_{view.fields['observations']}"] = "next_observations"
            keys = [view.fields["observations"], action]
            batch = rlstats.Loader(index, 64, keys, n_step=2, gamma=GAMMA).sample()
            at = expected["rows"].searchsorted(batch["rows"])
            found = {names.get(key, key): values for key, values in batch.items() if key != "weights"}
            assert_served(found, {name: values[at] for name, values in expected.items()})
