"""How the user says that a dataset is to be read. Statistics files and indices record it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from rlstats.errors import UsageError, suggest
from rlstats.selectors import Patterns, as_list

ROLES = ("observation", "next-observation", "action", "reward", "terminal", "timeout", "info", "metadata")
Roles = Mapping[str, str] | Iterable[str] | None
"""From patterns of fields to roles, or as `PATTERN=ROLE`."""


@dataclass(frozen=True)
class Reading:
    """What is None is inferred from the data."""

    layout: str | None = None
    episode_ends: str | None = None
    episode_pattern: str | None = None
    roles: tuple[tuple[str, str], ...] = ()
    """Of several patterns that match a field, the last counts."""
    keys: tuple[str, ...] = ()
    """The fields that the command was asked for. Naming a stored array is asking for it as it is stored."""

    row_axes: int = 1
    strict: bool = True
    """False lets lengths that nothing explains pass, for a caller that reports them itself."""

    @classmethod
    def of(
        cls,
        layout: str | None = None,
        episode_ends: str | None = None,
        episode_pattern: str | None = None,
        roles: Roles = None,
        keys: Patterns = None,
    ) -> Reading:
        """From the keywords of a public function."""
        for option, text in {
            "layout": layout,
            "episode_ends": episode_ends,
            "episode_pattern": episode_pattern,
        }.items():
            if not isinstance(text, str | None):
                raise UsageError(f"`{option}` takes text, not {text!r}.")
        pairs = (
            roles.items() if isinstance(roles, Mapping) else [w.rpartition("=")[::2] for w in as_list(roles)]
        )
        checked = tuple((str(pattern), str(role).replace("_", "-")) for pattern, role in pairs)
        for pattern, role in checked:
            if not pattern or role not in ROLES:
                raise UsageError(f"--role is PATTERN=ROLE, not {pattern}={role}. {suggest(role, ROLES)}")
        return cls(
            layout or None, episode_ends or None, episode_pattern or None, checked, tuple(as_list(keys))
        )

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Reading:
        """From a fit's `selection` or an index's `reading`, whose other entries are passed over."""
        roles = record.get("roles")
        layout, ends, pattern = (record.get(key) for key in ("layout", "episode_ends", "episode_pattern"))
        return cls.of(layout, ends, pattern, roles.split("\n") if isinstance(roles, str) else roles)

    def record(self) -> dict[str, str]:
        """Only what was said, and all as text."""
        roles = "\n".join(f"{pattern}={role}" for pattern, role in self.roles)
        said = {
            "layout": self.layout,
            "episode_ends": self.episode_ends,
            "episode_pattern": self.episode_pattern,
        }
        return {option: text for option, text in (said | {"roles": roles}).items() if text}
