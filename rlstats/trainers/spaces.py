"""Which field of a fit describes which part of a live environment's observations or actions."""

from __future__ import annotations

from collections.abc import Mapping

from rlstats.errors import RlstatsError, some
from rlstats.formats.stats import Stats
from rlstats.pairing import Target, mismatch
from rlstats.stats.field import FieldStats
from rlstats.trainers.fields import assemble, is_image, no_main_field, row_shape, with_role

Key = str | Mapping[str, str] | None
"""A field; for a Dict space, the group that holds its fields, or a mapping from its paths to fields."""


def field_for_box(stats: Stats, key: Key, role: str, shape: tuple[int, ...]) -> FieldStats:
    """The named field (or `a+b`, joined), or else the only one of that role that fits."""
    if isinstance(key, Mapping):
        raise RlstatsError(f"the {role} space is a single array, so key must be one field's name.")
    if key is None:
        images = [name for name, field in stats.items() if field.role == role and is_image(field)]
        names = with_role(stats, role) + images
        fitting = [name for name in names if row_shape(stats[name]) == shape] or names
        if len(fitting) != 1:
            raise no_main_field(stats, role, 'Name it with key="FIELD", or join several with "FIELD+FIELD".')
        key = fitting[0]
    return check_fit(assemble(stats, key, key), shape, role)


def field_for_path(stats: Stats, key: Key, role: str, path: str, shape: tuple[int, ...]) -> FieldStats | None:
    """The field for one entry of a Dict or Tuple space, whose `path` is as in `sensors/imu`, if any."""
    if isinstance(key, Mapping):
        return check_fit(assemble(stats, key[path], key[path]), shape, role) if path in key else None
    if key is not None:
        names = [name for name in stats if name == f"{key.rstrip('/')}/{path}"]
    else:
        own = {*with_role(stats, role), *(name for name, field in stats.items() if field.role == role)}
        names = [n for n in stats if n in own and path in (n, n.partition("/")[2], n.partition(".")[2])]
    if len(names) > 1:
        raise RlstatsError(f"{some(names)} all fit the {role} {path!r}. Choose with key={{{path!r}: FIELD}}.")
    return check_fit(stats[names[0]], shape, role) if names else None


def check_fit(field: FieldStats, shape: tuple[int, ...], role: str) -> FieldStats:
    if mismatch(Stats({field.name: field}), Target(field.name, shape, in_batches=True)):
        raise RlstatsError(
            f"the statistics of {field.name!r} have shape {field.shape}, and the environment's {role} "
            f"has shape "
            f"{shape}. Check that the dataset came from this environment, or choose another field with key=."
        )
    return field
