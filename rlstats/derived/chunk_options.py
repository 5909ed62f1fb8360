"""What the user says about action chunks, before it meets a dataset."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from rlstats.aliases import Json
from rlstats.derived.poses import POSE_FORMATS
from rlstats.errors import UsageError, suggest, whole_number
from rlstats.selectors import as_list, as_text

# One column of one chunk is always held whole.
MAX_HORIZON = 1_000_000
Poses = str | Iterable[str] | Mapping[str, str] | None
"""As `COLUMNS=FORMAT`, or from columns to formats."""


@dataclass(frozen=True)
class ChunkOptions:
    """What the user says about action chunks, before it meets a dataset."""

    horizon: int | None = None
    stride: int = 1
    per_step: bool = False
    tail: str = "repeat"
    delta_from: str | None = None
    state_columns: str | None = None
    """What stood in brackets after the field of `delta_from`."""
    delta_columns: str | None = None
    relative_pose: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        chunked, relative = self.horizon is not None, self.delta_from is not None
        require(
            {
                "--horizon must be at least 1": self.horizon is None or self.horizon >= 1,
                "--stride must be at least 1": self.stride >= 1,
                f"--horizon is limited to {MAX_HORIZON:,} steps, --stride included": (
                    (self.horizon or 0) * self.stride <= MAX_HORIZON
                ),
                "--tail is repeat or drop": self.tail in ("repeat", "drop"),
                "--tail needs --horizon": chunked or self.tail == "repeat",
                "--stride needs --horizon": chunked or self.stride == 1,
                "--per-step needs --horizon": chunked or not self.per_step,
                "--delta-columns needs --delta-from": relative or self.delta_columns is None,
                "--relative-pose needs --delta-from": relative or not self.relative_pose,
            }
        )
        for pose in self.relative_pose:
            columns, _, name = pose.rpartition("=")
            if not columns or name not in POSE_FORMATS:
                raise UsageError(
                    f"--relative-pose is COLUMNS=FORMAT, as in 0:6=xyz-rotvec, not {pose!r}. "
                    f"{suggest(name, POSE_FORMATS)}"
                )

    @classmethod
    def of(
        cls,
        horizon: int | None = None,
        stride: int = 1,
        per_step: bool = False,
        tail: str = "repeat",
        delta_from: str | None = None,
        delta_columns: Any = None,
        relative_pose: Poses = None,
    ) -> ChunkOptions:
        """Make the options from the keywords of a public function."""
        if not isinstance(delta_from, str | None):
            raise UsageError(f"`delta_from` takes the name of a field, not {delta_from!r}.")
        cut = re.fullmatch(r"(.+)\[([^][]+)\]\s*", delta_from or "")
        if isinstance(relative_pose, Mapping):
            relative_pose = [f"{as_text(key, 'relative_pose')}={name}" for key, name in relative_pose.items()]
        return cls(
            None if horizon is None else whole_number(horizon, "horizon"),
            whole_number(stride, "stride"),
            bool(per_step),
            tail,
            cut[1] if cut else delta_from,
            cut[2] if cut else None,
            as_text(delta_columns, "delta_columns"),
            tuple("=".join(map(str.strip, pose.split("="))) for pose in as_list(relative_pose)),
        )

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> ChunkOptions:
        """Make the options from a fit's `selection`, whose other entries are passed over."""
        own = {option.name: record[option.name] for option in fields(cls) if option.name in record}
        own["relative_pose"] = tuple(own.get("relative_pose", ()))
        return cls(**own)

    def record(self) -> Json:
        """Return the options as a fit's `selection` holds them, without those that do not apply."""
        said = vars(self) | {
            "stride": self.stride if self.stride > 1 else None,
            "per_step": self.per_step or None,
            "tail": self.tail if self.horizon else None,
            "relative_pose": list(self.relative_pose) or None,
        }
        return {name: value for name, value in said.items() if value is not None}

    def __bool__(self) -> bool:
        return self.horizon is not None or self.delta_from is not None


def require(rules: Mapping[str, bool]) -> None:
    """Raise a usage error with the text of the first rule that does not hold."""
    for rule, holds in rules.items():
        if not holds:
            raise UsageError(f"{rule}.")
