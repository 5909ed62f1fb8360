"""Laws that hold for every generated dataset, through the public API alone.

RLSTATS_LAW_SEEDS=FIRST:STOP chooses other datasets, and `make fuzz` runs thousands.
"""

import os
import shlex

import numpy as np
import pytest

import rlstats
from laws import model
from laws.conventions import CONVENTIONS
from laws.generator import FORMATS, draw, draw_tuning
from rlstats.tuning import TUNING
from support import rlstats_here

SEEDS = range(*map(int, os.environ.get("RLSTATS_LAW_SEEDS", f"0:{3 * len(CONVENTIONS)}").split(":")))
GAMMA = 0.9


class Case:
    """A stored dataset. Work on it gives the truth at once, or asks first."""

    def __init__(self, seed, folder):
        self.drawn, self.random, self.folder = draw(seed), np.random.default_rng([seed, 1]), folder
        self.episodes, self.has_final = self.drawn.episodes, self.drawn.convention.has_final
        self.fields, self.nonfinite = self.drawn.fields, "skip" if self.drawn.has_nan else "error"
        # Zarr is slow to write many small arrays in.
        is_small = sum(map(len, self.drawn.stores.values())) < 12
        self.path = self.stored_as(self.random.choice(FORMATS if is_small else FORMATS[:-1]), "first")
        print(self.drawn.story, self.path)

    def stored_as(self, form, name):
        return self.drawn.write(self.folder / name, form, self.random)

    def told(self, path=None):
        return rlstats.open(path or self.path, **self.drawn.truth)

    def answered(self, work, path=None):
        try:
            return work(path or self.path)
        except rlstats.RlstatsError as error:
            assert "rlstats inspect" in str(error) and not self.drawn.is_ordinary, error
        return work(self.told(path))

    def fit(self, source, **options):
        return rlstats.fit(source, nonfinite=self.nonfinite, gamma=GAMMA, **options)

    def served(self, source, keys=("observations", "actions", "rewards", "returns_to_go"), **options):
        """One epoch as a single batch, under the model's names."""
        names = self.fields | ({"returns_to_go": "returns_to_go"} if "rewards" in self.fields else {})
        keys = [names[key] for key in keys if key in names]
        batches = list(rlstats.Loader(source, 64, keys, shuffle=False, gamma=GAMMA, **options))
        names |= {
            "next_observations": f"next_{names['observations']}",
            "actions_mask": f"{names['actions']}_mask",
        }
        own = {stored: name for name, stored in names.items()}
        return {own.get(key, key): np.concatenate([batch[key] for batch in batches]) for key in batches[0]}

    def stored_rows(self, name, episodes=None):
        """Next observations hold the final one, and are not fitted."""
        has_twins = any("next_" in key for arrays in self.drawn.stores.values() for key in arrays)
        return model.rows(episodes or self.episodes, name, self.has_final and not has_twins)

    def some_episodes(self):
        count = len(self.episodes)
        return sorted(self.random.choice(count, self.random.integers(1, count + 1), replace=False).tolist())


# Seed 1767 reaches its only goal one step before the time limit.
@pytest.fixture(params=sorted({*SEEDS, 1767}))
def case(request, tmp_path, cache_home, monkeypatch):
    for name, size in draw_tuning(np.random.default_rng([request.param, 2])).items():
        monkeypatch.setattr(TUNING, name, size)
    return Case(request.param, tmp_path)


def in_one_round(number):
    """Try a slow law on each convention once, unless the seeds are chosen. Laws differ in their rounds."""
    count = len(CONVENTIONS)
    seeds = SEEDS if "RLSTATS_LAW_SEEDS" in os.environ else SEEDS[number * count : (number + 1) * count]
    return pytest.mark.parametrize("case", seeds, indirect=True)


def assert_statistics(found, values):
    for name, expected in model.statistics(values).items():
        np.testing.assert_allclose(
            np.ravel(getattr(found, name)), np.ravel(expected), 1e-9, 1e-9, err_msg=name
        )


def assert_served(found, expected):
    for name, values in found.items():
        np.testing.assert_allclose(
            values.reshape(expected[name].shape), expected[name], 1e-5, 1e-5, err_msg=name
        )


@pytest.mark.parametrize("number", range(3))
def test_each_default_round_draws_every_layout(number):
    seeds = range(number * len(CONVENTIONS), (number + 1) * len(CONVENTIONS))
    layouts = {draw(seed).truth.get("layout", "groups") for seed in seeds}
    assert layouts == {"flat", "groups", "episode-axis", "environment-axis"}


def test_fit_equals_the_model(case):
    stats = case.answered(case.fit)
    for name, stored in case.fields.items():
        assert_statistics(stats[stored], case.stored_rows(name))
    # A mean needs no episodes, so where they are open the fit goes ahead without their statistics.
    assert stats.episodes or not case.drawn.is_ordinary
    episodes = stats.episodes or case.fit(case.told()).episodes
    assert_statistics(episodes["length"], list(map(model.steps, case.episodes)))
    if "rewards" in case.fields:
        assert_statistics(episodes["return"], model.returns(case.episodes))
        assert_statistics(episodes["discounted_return"], model.running_returns(case.episodes, GAMMA))


@in_one_round(0)
def test_groups_and_chunks_equal_the_model(case):
    chosen, action = case.some_episodes(), case.fields["actions"]
    options = {"keys": action, "episodes": chosen, "group_by": "episode", "horizon": 3}
    stats = case.answered(lambda source: case.fit(source, **options))
    assert_statistics(stats[action], model.action_chunks([case.episodes[n] for n in chosen], 3))
    for number, group in zip(chosen, stats.groups.values(), strict=True):
        assert_statistics(group[action], model.action_chunks([case.episodes[number]], 3))


def test_batches_equal_the_model_whatever_the_keys_and_the_selection(case):
    keys = ["observations", "actions"] + ["rewards", "returns_to_go"] * (not case.drawn.has_nan)
    offsets, n_step = [-1, 0, 2], int(case.random.integers(1, 4))
    for own_keys, chosen, options in [
        (keys, None, {"n_step": n_step}),
        (keys[1:], case.some_episodes(), {"n_step": n_step}),
        (keys, case.some_episodes(), {}),
    ]:
        window = {} if options else {"steps": {case.fields["actions"]: offsets}}
        expected = model.epoch(
            case.episodes, case.has_final, chosen, options.get("n_step"), GAMMA, window and offsets
        )
        if expected:
            asked = {"keys": own_keys, "episodes": chosen, **options, **window}
            assert_served(case.answered(lambda source, asked=asked: case.served(source, **asked)), expected)


def test_the_episodes_that_open_gives_are_the_model(case):
    found = case.answered(lambda source: list(map(dict, rlstats.open(source))))
    assert len(found) == len(case.episodes)
    for own, episode in zip(found, case.episodes, strict=True):
        for name, stored in case.fields.items():
            expected = case.stored_rows(name, [episode])
            np.testing.assert_array_equal(own[stored].reshape(expected.shape), expected)


@in_one_round(1)
def test_nothing_changes_with_format_keys_workers_or_shards(case):
    other, key = case.stored_as(case.random.choice(FORMATS[:-1]), "second"), case.fields["observations"]
    shards = [case.answered(lambda s, n=n: case.fit(s, keys=key, shard=(n, 2)), other) for n in (0, 1)]
    alone = case.answered(lambda source: case.fit(source, keys=key, workers=3), other)
    for stats in (alone, rlstats.merge(shards)):
        assert_statistics(stats[key], case.stored_rows("observations"))


@in_one_round(2)
def test_a_copy_reads_alike_and_its_inverse_restores(case):
    told, copy, back = case.told(), case.folder / "copy", case.folder / "back"
    names = ["observations", "actions"][: 1 + (case.episodes[0]["actions"].dtype.kind == "f")]
    keys = [case.fields[name] for name in names]
    rlstats.apply(told, case.fit(told), copy, keys=keys, format="hdf5")
    rlstats.apply(copy, None, back, inverse=True)
    for name, key in zip(names, keys, strict=True):
        rows = case.stored_rows(name)
        for path, expected in ((copy, model.zscore(rows, rows)), (back, rows)):
            found = np.concatenate([episode[key] for episode in rlstats.open(path)])
            np.testing.assert_allclose(found, expected, 1e-4, 1e-4)


@in_one_round(0)
def test_an_index_draws_the_steps_of_the_model(case):
    rewards = model.rows(case.episodes, "rewards", False)
    by_reward = "rewards" in case.fields and not case.drawn.has_nan and np.ptp(rewards) > 0
    how = {"by": "reward" if by_reward else "uniform", "alpha": 1, "epsilon": 0}
    with case.answered(lambda source: rlstats.build_index(source, case.folder / "i", **how)) as index:
        chances = (
            model.chances_by_reward(case.episodes) if by_reward else np.full(len(rewards), 1 / len(rewards))
        )
        np.testing.assert_allclose(index.probabilities(np.arange(len(index))), chances, 1e-5, 1e-9)
        batch = rlstats.Loader(index, 32, case.fields["actions"]).sample()
    actions = model.rows(case.episodes, "actions", False)
    np.testing.assert_array_equal(batch[case.fields["actions"]], actions[batch["rows"]])


@in_one_round(1)
def test_a_loader_restored_at_any_step_goes_on_alike(case):
    def loader():
        return rlstats.Loader(case.told(), 16, case.fields["actions"], seed=3)

    first = loader()
    states, rows = zip(*((first.state_dict(), batch["rows"].tolist()) for batch in first), strict=True)
    taken, restored = int(case.random.integers(len(rows))), loader()
    restored.load_state_dict(states[taken])
    rest = [batch["rows"].tolist() for batch in restored]
    assert rest == (list(rows[taken + 1 :]) or [batch["rows"].tolist() for batch in first])


def test_check_finds_no_fault_but_the_nan_that_was_planted(case):
    report = rlstats.check(case.told())
    has_nan = "rewards" in case.fields and np.isnan(model.rows(case.episodes, "rewards", False)).any()
    assert {f.kind for f in report.findings if f.severity == "fault"} == ({"nonfinite"} if has_nan else set())
    assert (report.episodes, report.steps) == (len(case.episodes), sum(map(model.steps, case.episodes)))


@in_one_round(2)
def test_a_saved_description_serves_without_a_question(case):
    rlstats.inspect(case.path, save=True, **case.drawn.truth)
    keys = ["observations", "actions"]
    if expected := model.epoch(case.episodes, case.has_final, None, 2, GAMMA):
        assert_served(case.served(case.path, keys, n_step=2), expected)


def test_the_commands_of_a_question_answer_it(case):
    """Whichever answer is taken, it is accepted, and the same question does not come again."""
    asked = []
    while True:
        try:
            batch = case.served(case.path, ["actions"], n_step=2)
            break
        except rlstats.RlstatsError as error:
            commands = [line.strip() for line in str(error).splitlines() if "rlstats inspect" in line]
            assert commands and str(error) not in asked, error
            asked.append(str(error))
            rlstats_here(*shlex.split(commands[0], comments=True)[1:])
    assert len(batch["rows"]) and len(asked) <= 4
