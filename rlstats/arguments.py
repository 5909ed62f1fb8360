"""Every option of the public functions and of the commands, each with its help, its check and its default.

A record here is a `TypedDict`, so that type checkers and editors know the keywords. A function takes one as
`**options: Unpack[Record]` under `takes_options`, and the command line makes its flags from the same record.
Rules between several options lie with the code that uses them.

This module loads no NumPy, so that `--help` is quick. That is why some types are in quotes.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, TypedDict

from rlstats.keywords import (
    COMM,
    COUNT,
    DESCRIPTION,
    DISCOUNT,
    FLOAT_TYPE,
    FOR_FIELDS,
    FUNCTION,
    LEVELS,
    NEW_NAMES,
    NONFINITE,
    NUMBER,
    NUMBERS,
    PATH,
    POOLING,
    POSITIVE,
    PRESET,
    RENAMES,
    REPEATED,
    SHARE,
    STATS,
    SWITCH,
    TEXT,
    WHOLE,
    Option,
    one_of,
)
from rlstats.selectors import Numbers, Patterns
from rlstats.stats.presets import CONSTANT_RULES, EPS_MODES, PRESETS
from rlstats.storage.registry import writable_names

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from rlstats.aliases import PathLike
    from rlstats.datasets.description import ByField, DescriptionSource
    from rlstats.derived.chunks import Poses
    from rlstats.formats.stats import Stats
    from rlstats.parallel.job import Progress

# Each is one value for all fields, or a mapping from patterns of fields to values.
FieldNumbers = float | Mapping[str, float] | None
FieldTexts = str | Mapping[str, str] | None
FieldSwitches = bool | Mapping[str, bool] | None
GAMMA = 0.99
WRITTEN_LAYOUTS = ("d4rl", "robomimic", "replay-buffer", "act", "minari", "lerobot", "lerobot-v2")


def _switch(help: str) -> Option:
    return Option(help, kind=SWITCH, default=False)


def _part(help: str, metavar: str = "NUMBER") -> Option:
    return Option(help, metavar, FOR_FIELDS)


class FieldKeywords(TypedDict, total=False):
    keys: Annotated[Patterns, Option("Only this field, group or glob.", "PATTERN", REPEATED)]
    exclude: Annotated[Patterns, Option("Leave out these fields.", "PATTERN", REPEATED)]


class SubsetKeywords(TypedDict, total=False):
    hold_out: Annotated[
        float | None,
        Option(
            "Set aside this share of the episodes, such as 0.1, as the split val. The others are train, "
            "the default.",
            "SHARE",
            SHARE,
        ),
    ]
    split_seed: Annotated[int, Option("The seed that decides which episodes are set aside.", "N", WHOLE, 0)]
    best: Annotated[
        float | None,
        Option("Keep this share of the episodes: those with the highest returns.", "SHARE", SHARE),
    ]
    trim_idle: Annotated[
        bool, _switch("Leave out the steps at each episode's start and end in which nothing moves.")
    ]
    keep_steps: Annotated[
        "str | PathLike | Mapping[int | str, tuple[int, int]] | None",
        Option("Cut episodes to the steps that this file lists, in lines such as `demo_3 20:350`.", "@FILE"),
    ]


class EpisodeKeywords(SubsetKeywords, total=False):
    episodes: Annotated[
        Numbers,
        Option(
            "Take only these episodes: 0:100,120 (0 to 99, and 120), names such as demo_12, or a list in "
            "@FILE.",
            "RANGES",
        ),
    ]
    exclude_episodes: Annotated[
        Numbers, Option("Leave out these episodes, written in the same way.", "RANGES")
    ]
    split: Annotated[
        str | None,
        Option(
            "Take only this split: one that the dataset has, or train or val with --hold-out.", "NAME", TEXT
        ),
    ]


class CameraKeywords(TypedDict, total=False):
    images: Annotated[bool, _switch("Also decode videos, and JPEG or PNG frames.")]
    image_stride: Annotated[int, Option("Use only every Nth frame.", "N", COUNT, 1)]


class ReadingKeywords(TypedDict, total=False):
    description: Annotated[
        "DescriptionSource",
        Option(
            "A file from `rlstats inspect` that says what the rows mean. By default, DATASET.rlstats.json "
            "is used if it is there.",
            "FILE",
            DESCRIPTION,
        ),
    ]
    layout: Annotated[
        str | None,
        Option(
            "Read the dataset in this layout, such as d4rl or robomimic. plain reads the arrays as they "
            "are stored.",
            "NAME",
        ),
    ]
    episode_ends: Annotated[
        str | None,
        Option(
            "Say where episodes end: FIELD (where that flag is set), every:N (steps), ids:FIELD (where it "
            "changes) or none. Join rules with +. The manual's page on layouts explains the others: "
            "ends:, offsets:, lengths:, lasts:, starts:, before:, restarts:, clears:, zeros:, leaps:, "
            "jump and shuffled.",
            "RULE",
        ),
    ]
    episode_pattern: Annotated[
        str | None,
        Option(
            "Say how the arrays' paths name episodes and fields, as in 'run{episode}/{field}'.", "PATTERN"
        ),
    ]
    roles: Annotated[
        "ByField",
        Option(
            "Say what fields are: observation, next-observation, action, reward, terminal, timeout, "
            "flag, info or metadata.",
            "PATTERN=ROLE",
            REPEATED,
        ),
    ]


class MeaningKeywords(TypedDict, total=False):
    """These go into a description, which is how the other functions get them."""

    last_row: Annotated[
        str | None,
        Option(
            "Whether an episode's last row is a real step, or only the observation that it ended on.",
            kind=one_of("step", "final-observation"),
        ),
    ]
    offsets: Annotated[
        "ByField",
        Option(
            "1 if the field's value for step t lies in row t+1, as Dreamer's rewards do.",
            "FIELD=0|1",
            REPEATED,
        ),
    ]
    terminations: Annotated[
        str | None,
        Option(
            "Which steps terminate: FIELD (where it is set), zeros:FIELD (where it is 0), ends (every "
            "last step) or none.",
            "RULE",
        ),
    ]
    time_limit: Annotated[
        int | str | None,
        Option(
            "An episode that ends after so many steps, or with this flag set, ran out of time and did not "
            "terminate.",
            "STEPS|FIELD|none",
        ),
    ]
    padding: Annotated[
        str | None,
        Option(
            "Which rows only fill space: zeros, leading, constant, repeats, value:NUMBER, lengths:FIELD, "
            "mask:FIELD, after:FIELD or none.",
            "RULE",
        ),
    ]
    column_names: Annotated["ByField", Option("The names of a field's columns.", "FIELD=A,B,...", REPEATED)]
    channel_order: Annotated["ByField", Option("The order of a camera's colours.", "FIELD=rgb|bgr", REPEATED)]
    absent_chunks: Annotated[
        "ByField",
        Option(
            "The field's absent chunks are no loss, so read them as its fill value.", "FIELD=fill", REPEATED
        ),
    ]
    fps: Annotated[float | None, Option("Steps a second.", "N", NUMBER)]


class ChunkKeywords(TypedDict, total=False):
    horizon: Annotated[
        int | None, Option("Use action chunks: for each step, the H actions from there on.", "H", WHOLE)
    ]
    stride: Annotated[int, Option("A chunk takes every Nth action.", "N", COUNT, 1)]
    per_step: Annotated[bool, _switch("Give each of a chunk's H steps its own statistics.")]
    tail: Annotated[
        str,
        Option(
            "If a chunk reaches past the episode's end, repeat the last action, or drop the chunk.",
            kind=one_of("repeat", "drop"),
            default="repeat",
        ),
    ]
    delta_from: Annotated[
        str | None,
        Option(
            "Make the actions relative: subtract this field, or its columns (state[7:14]), as it is at "
            "the chunk's first step.",
            "FIELD",
            TEXT,
        ),
    ]
    delta_columns: Annotated[
        Numbers | Iterable[str],
        Option(
            "Make only these columns relative, as in 0:6,7:13 or '!*gripper*'. 0:6@7:13 pairs columns of "
            "the action with others of the state.",
            "COLUMNS",
        ),
    ]
    relative_pose: Annotated[
        "Poses",
        Option(
            "These columns are a pose, to be put in the state's frame: xyz-rotvec, xyz-rot6d, xyz-euler, "
            "xyz-xyzw or xyz-wxyz.",
            "COLUMNS=FORMAT",
            REPEATED,
        ),
    ]


class PartKeywords(TypedDict, total=False):
    """These override parts of the preset's formula."""

    columns: Annotated[
        Any, _part("Normalize only these columns, as in 0:6,8 (0 to 5, and 8) or '!*gripper*'.", "LIST")
    ]
    # None switches the clip off, so the default has to be something else.
    clip: Annotated[
        Any,
        Option(
            "Clip the result to ±BOUND, or to LOW,HIGH. none removes the preset's clip.",
            "BOUND",
            FOR_FIELDS,
            ...,
        ),
    ]
    eps: Annotated[
        FieldNumbers,
        _part("Epsilon, a small number that keeps the divisor (the std or the range) away from 0."),
    ]
    eps_mode: Annotated[FieldTexts, _part(f"How epsilon is used: {', '.join(EPS_MODES)}.", "MODE")]
    floor: Annotated[FieldNumbers, _part("The smallest std or range to divide by.")]
    ddof: Annotated[FieldNumbers, _part("1 for the sample variance, 0 for the population's.")]
    prior_count: Annotated[FieldNumbers, _part("Act as if so many more rows with mean 0 had been seen.")]
    prior_var: Annotated[FieldNumbers, _part("The variance of the rows that --prior-count adds.")]
    target_range: Annotated[
        Any, _part("The interval that a min-max or quantile preset maps onto.", "LOW,HIGH")
    ]
    quantile_range: Annotated[
        Any, _part("The two quantiles that a quantile preset maps from, as in 0.1,0.9.", "LOW,HIGH")
    ]
    constant: Annotated[
        FieldTexts, _part(f"The rule for a constant column: {', '.join(CONSTANT_RULES)}.", "RULE")
    ]
    multiply: Annotated[FieldNumbers, _part("Multiply the result by this, before adding and clipping.")]
    add: Annotated[FieldNumbers, _part("Add this to the result, before clipping.")]
    center: Annotated[FieldSwitches, Option("Only scale the values, and subtract nothing.")]
    scale: Annotated[FieldSwitches, Option("Only centre the values, and divide by nothing.")]


class FormulaKeywords(PartKeywords, total=False):
    preset: Annotated[
        FieldTexts,
        Option(
            "The formula, zscore by default. actions=minmax sets it for one field. "
            f"One of: {', '.join(PRESETS)}.",
            "[PATTERN=]NAME",
            PRESET,
        ),
    ]


class GroupKeyword(TypedDict, total=False):
    group: Annotated[str | int | None, Option("Use one group of a fit that had --group-by.", "NAME")]


class ForceKeyword(TypedDict, total=False):
    force: Annotated[bool, _switch("Replace an existing output.")]


class ResumeKeyword(TypedDict, total=False):
    resume: Annotated[bool, _switch("Carry on from an interrupted run, if there is one.")]


class AnonymousKeyword(TypedDict, total=False):
    anonymous: Annotated[bool, _switch("Send no credentials to URLs.")]


class WorkerKeywords(TypedDict, total=False):
    workers: Annotated[
        int | None, Option("Threads in each process. By default, one for each core.", "N", COUNT)
    ]
    comm: Annotated[
        Any, Option("An mpi4py communicator. All ranks make the call and get the result.", kind=COMM)
    ]


class JobKeywords(WorkerKeywords, total=False):
    memory: Annotated[
        int | str | None, Option("The memory for buffers in each process. By default, 512MiB.", "SIZE")
    ]
    progress: Annotated[
        "Progress | None",
        Option("A function that is called with a phase, the bytes done and the bytes in all.", kind=FUNCTION),
    ]


class ScanKeywords(FieldKeywords, ReadingKeywords, ForceKeyword, AnonymousKeyword, JobKeywords):
    """Every function that reads through a whole dataset takes these."""


class OpenKeywords(ReadingKeywords, MeaningKeywords, AnonymousKeyword):
    pass


class InspectKeywords(FieldKeywords, OpenKeywords, ForceKeyword, WorkerKeywords, total=False):
    save: Annotated[bool, _switch("Keep the description beside the dataset, where every command finds it.")]


class MergeKeywords(ForceKeyword, AnonymousKeyword, total=False):
    weights: Annotated[
        str | Iterable[float] | None,
        Option("Weigh the datasets by these shares rather than by their sizes, as in 3,1.", "W,..."),
    ]


class StatisticKeywords(TypedDict, total=False):
    per: Annotated[
        str | None,
        Option(
            "One statistic for each element of a row (the default), each channel (the default for images), "
            "or the whole field.",
            kind=POOLING,
        ),
    ]
    row_axes: Annotated[
        int, Option("Treat the first N axes as rows, as 2 does for (step, environment, ...).", "N", COUNT, 1)
    ]
    nonfinite: Annotated[
        str, Option("Stop at NaN or infinity, or leave them out and count them.", None, NONFINITE, "error")
    ]
    ewma: Annotated[
        float | None,
        Option(
            "Also compute a moving mean and variance, in which earlier rows fade by this factor.",
            "BETA",
            DISCOUNT,
        ),
    ]
    ewma_batch: Annotated[int, Option("The rows in one update of --ewma.", "ROWS", WHOLE, 1)]
    ewma_per_element: Annotated[
        bool, _switch("Let --ewma fade once for each row, rather than once for each update.")
    ]
    gamma: Annotated[
        float,
        Option("The discount of the running return, which the preset sb3-reward uses.", "G", DISCOUNT, GAMMA),
    ]


class PiecewiseKeywords(ResumeKeyword, total=False):
    shard: Annotated[
        str | tuple[int, int] | None,
        Option("Fit only part I of N, counted from 0. `rlstats merge` combines the parts.", "I/N"),
    ]
    update: Annotated[
        "Stats | PathLike | None",
        Option(
            "Start from these statistics, and add the files that they have not counted.", "STATS.json", STATS
        ),
    ]


class FitKeywords(
    ScanKeywords,
    EpisodeKeywords,
    CameraKeywords,
    StatisticKeywords,
    ChunkKeywords,
    PiecewiseKeywords,
    MergeKeywords,
    total=False,
):
    quantiles: Annotated[
        bool | Iterable[float],
        Option("Also compute the exact 0.01, 0.1, 0.5, 0.9 and 0.99 quantiles.", kind=LEVELS, default=False),
    ]
    group_by: Annotated[
        str | None,
        Option(
            "Also compute statistics for each dataset, each episode, or each value of a field.",
            "dataset|episode|FIELD",
            TEXT,
        ),
    ]
    transform: Annotated[
        Callable[[dict[str, Any]], Mapping[str, Any]] | None,
        Option("Takes an episode as a dict of arrays, and returns the arrays to fit.", kind=FUNCTION),
    ]


class ThresholdKeywords(TypedDict, total=False):
    max_value: Annotated[
        float,
        Option("Warn of values that are larger than this once they are normalized.", "UNITS", NUMBER, 10.0),
    ]
    max_shift: Annotated[
        float,
        Option(
            "It is a fault if a column's centre is this far from that of --stats, in normalized units.",
            "UNITS",
            NUMBER,
            3.0,
        ),
    ]
    max_ratio: Annotated[
        float,
        Option(
            "It is a fault if a column's spread differs from that of --stats by this factor.",
            "FACTOR",
            NUMBER,
            5.0,
        ),
    ]
    max_clipped: Annotated[
        float,
        Option(
            "It is a fault if the preset would clip more than this share of a column.", "SHARE", NUMBER, 0.2
        ),
    ]


class PoolingKeywords(TypedDict, total=False):
    per: Annotated[
        str | None,
        Option(
            "Judge each element of a row, each channel, or the whole field. By default, as --stats were "
            "fitted.",
            kind=POOLING,
        ),
    ]
    row_axes: Annotated[
        int | None, Option("Treat the first N axes as rows. By default, as --stats were fitted.", "N", COUNT)
    ]


class ReportKeywords(
    ScanKeywords,
    EpisodeKeywords,
    CameraKeywords,
    PoolingKeywords,
    ChunkKeywords,
    ThresholdKeywords,
    FormulaKeywords,
    GroupKeyword,
    total=False,
):
    stats: Annotated[
        "Stats | PathLike | None",
        Option(
            "Also say how the data differs from these statistics, a trainer's file or another dataset.",
            "STATS.json",
            STATS,
        ),
    ]


class CheckKeywords(ReportKeywords, total=False):
    suspects: Annotated[
        "PathLike | None",
        Option(
            "Write the episodes that deserve a look to this file, which --exclude-episodes @FILE reads.",
            "FILE",
            PATH,
        ),
    ]


class StorageKeywords(TypedDict, total=False):
    format: Annotated[
        str | None,
        Option(
            "The file format to write. By default it follows the output's suffix, or else the input.",
            kind=one_of(*writable_names()),
        ),
    ]
    compression: Annotated[
        str | None,
        Option(
            "How to compress the arrays that are written anew: none, gzip, lzf, lz4 or zstd. By default, "
            "as in the input.",
            "NAME[:LEVEL]",
        ),
    ]
    lossless: Annotated[bool, _switch("LeRobot: store frames as PNG pictures rather than encode a video.")]
    allow_loss: Annotated[
        bool, _switch("Leave out what the copy's layout or format cannot hold, rather than stop.")
    ]


class LayoutKeyword(TypedDict, total=False):
    to: Annotated[
        str | None,
        Option(
            f"The layout to write, by default the input's: {', '.join(WRITTEN_LAYOUTS)}.",
            "LAYOUT",
            one_of(*WRITTEN_LAYOUTS),
        ),
    ]


class ConversionKeywords(TypedDict, total=False):
    rename: Annotated[
        Mapping[str, str] | None,
        Option("Rename a field. pos+grip=state joins two into one.", "OLD=NEW", NEW_NAMES),
    ]
    fps: Annotated[float | None, Option("Steps a second, if the dataset does not say.", "N", NUMBER)]
    task: Annotated[
        str | None,
        Option(
            "What the robot does. Episodes without a task get it, or all do if each has one.", "TEXT", TEXT
        ),
    ]
    every: Annotated[int, Option("Keep every Nth step. Rewards in between are added up.", "N", COUNT, 1)]


class WriteKeywords(
    ScanKeywords, LayoutKeyword, ConversionKeywords, EpisodeKeywords, StorageKeywords, ResumeKeyword
):
    pass


class CopyKeywords(WriteKeywords, total=False):
    images: Annotated[bool, _switch("LeRobot: decode copied videos for exact statistics.")]


class ChangeKeywords(TypedDict, total=False):
    nonfinite: Annotated[
        str | None,
        Option("Stop at NaN or infinity, or let them through. By default, as in the fit.", kind=NONFINITE),
    ]
    dtype: Annotated[
        "DTypeLike | None",
        Option(
            "The type of the normalized fields. By default floats keep theirs, and integers become float32.",
            None,
            FLOAT_TYPE,
        ),
    ]


class ApplyKeywords(WriteKeywords, FormulaKeywords, GroupKeyword, ChangeKeywords, total=False):
    inverse: Annotated[
        bool, _switch("Undo a normalization. For a copy that apply wrote, you need no --stats.")
    ]
    returns_to_go: Annotated[
        float | None, Option("Add the field returns_to_go, with this discount.", "GAMMA", DISCOUNT)
    ]


class ExportKeywords(FormulaKeywords, GroupKeyword, ForceKeyword, total=False):
    fields: Annotated[
        Mapping[str, str | Sequence[str]] | None,
        Option(
            "Fill the trainer's entry NAME with a field, its columns (state[0:7]) or several (pos+grip).",
            "NAME=FIELD",
            RENAMES,
        ),
    ]
    actions: Annotated[
        str | None,
        Option(
            "What the trainer normalizes: the actions as they are stored (absolute), or after it "
            "subtracts the state (delta). openpi needs this.",
            kind=one_of("absolute", "delta"),
        ),
    ]
    name: Annotated[
        str | None, Option("OpenVLA, Octo: the dataset's key. GR00T: the embodiment.", "NAME", TEXT)
    ]
    state_keys: Annotated[
        Patterns, Option("GR00T: an action group whose config sets state_key to its name.", "GROUP", REPEATED)
    ]
    base: Annotated[
        "PathLike | None",
        Option("LeRobot: the file whose other entries are kept. By default the dataset's own.", "FILE", PATH),
    ]


class ImportKeywords(ForceKeyword, total=False):
    fields: Annotated[
        Mapping[str, str | Sequence[str]] | None,
        Option(
            "Give your field NAME the statistics of a field of the file, its columns (state[0:7]) or several "
            "(pos+grip).",
            "NAME=FIELD",
            RENAMES,
        ),
    ]
    name: Annotated[str | None, Option("Which dataset (OpenVLA, Octo) or embodiment (GR00T).", "NAME", TEXT)]


class IndexKeywords(ScanKeywords, EpisodeKeywords, total=False):
    alpha: Annotated[
        float | None,
        Option(
            "The exponent of the priorities; 0 makes all steps alike. By default 0.6, but 1 for return, "
            "rw, aw and top.",
            "A",
            NUMBER,
        ),
    ]
    epsilon: Annotated[
        float | None,
        Option(
            "Added to each priority. By default 0 (0.01 for reward) when building, and 1e-5 in later "
            "updates.",
            "E",
            NUMBER,
        ),
    ]
    temperature: Annotated[
        float | None,
        Option(
            "For rw and aw: the lower, the more the best episodes are favoured. By default 0.1.",
            "T",
            POSITIVE,
        ),
    ]
    top: Annotated[
        float | None, Option("The share of episodes that top keeps. By default 0.1.", "SHARE", SHARE)
    ]
    window: Annotated[int | None, Option("Draw only rows that start H steps of one episode.", "H", COUNT)]
    dataset_weights: Annotated[
        Sequence[float] | None, Option("Each dataset's share of the draws, as in 3,1.", "W,...", NUMBERS)
    ]
    numbering: Annotated[
        str,
        Option(
            "Number every step, or as D4RL's qlearning_dataset does.", None, one_of("file", "d4rl"), "file"
        ),
    ]
    nonfinite: Annotated[
        str,
        Option("Stop at a score that is NaN or infinite, or pass over its row.", None, NONFINITE, "error"),
    ]


class LoaderKeywords(EpisodeKeywords, ReadingKeywords, AnonymousKeyword, PartKeywords):
    """The `Loader` shares these with the commands."""
