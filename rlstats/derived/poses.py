"""Convert between ways of writing a pose, and take a pose into the frame of another and back out of it.

A pose here is a sequence of components, each an array of any shape, so every step is one sweep over long
arrays. `xp` is their library, NumPy or torch. Rotations pass through unit quaternions, ordered x, y, z, w.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

Parts = Sequence[Any] | np.ndarray[Any, Any]

# As close to gimbal lock as SciPy lets Euler angles come before it sets the third to 0.
_LOCKED = 1e-7


class PoseFormat(NamedTuple):
    """One way of writing poses: three columns for the position, and then those of the rotation."""

    width: int
    to_quaternion: Callable[[Parts, Any], Parts]
    from_quaternion: Callable[[Parts, Any], Parts]

    def decode(self, columns: Parts, xp: Any = np) -> Any:
        """Return the position and the quaternion, shaped (7, ...). Columns that hold no rotation give NaN."""
        with _without_warnings(xp):
            return _stacked([*columns[:3], *self.to_quaternion(columns[3:], xp)], xp)

    def relative(self, poses: Parts, frames: Parts, xp: Any = np) -> Parts:
        """Return decoded poses in the decoded frames, in this format: p = Rs' (pa - ps) and R = Rs' Ra."""
        with _without_warnings(xp):
            position = _turned_back([poses[i] - frames[i] for i in range(3)], frames[3:])
            # q and -q are one rotation, and statistics over both would mean nothing.
            turn = _short_way(_difference(frames[3:], poses[3:]), xp)
            return [*position, *self.from_quaternion(turn, xp)]

    def absolute(self, poses: Parts, frames: Parts, xp: Any = np) -> Parts:
        """Undo `relative`. Of the two quaternions of a rotation, this takes the one nearer to the frame's."""
        inverse = [-frames[3], -frames[4], -frames[5], frames[6]]
        with _without_warnings(xp):
            position = [frames[i] + step for i, step in enumerate(_turned_back(poses[:3], inverse))]
            turn = _difference(inverse, _short_way(poses[3:], xp))
            return [*position, *self.from_quaternion(turn, xp)]


def _without_warnings(xp: Any) -> contextlib.AbstractContextManager[Any]:
    return np.errstate(all="ignore") if xp is np else contextlib.nullcontext()


def _stacked(parts: Parts, xp: Any) -> Any:
    return np.array(parts) if xp is np else xp.stack(parts)


def _dot(one: Parts, other: Parts) -> Any:
    total = one[0] * other[0]
    for i in range(1, len(one)):
        total = total + one[i] * other[i]
    return total


def _unit(vector: Parts, xp: Any) -> Parts:
    length = xp.sqrt(_dot(vector, vector))
    return [part / length for part in vector]


def _short_way(quaternion: Parts, xp: Any) -> Parts:
    """Return whichever of q and -q turns by at most 180 degrees."""
    sign = xp.where(quaternion[3] < 0, -1.0, 1.0)
    return [part * sign for part in quaternion]


def _difference(start: Parts, end: Parts) -> Parts:
    """Return the inverse of the quaternion `start` times the quaternion `end`."""
    (x, y, z, w), (a, b, c, d) = start, end
    return [
        w * a - x * d - (y * c - z * b),
        w * b - y * d - (z * a - x * c),
        w * c - z * d - (x * b - y * a),
        w * d + x * a + y * b + z * c,
    ]


def _turned_back(vector: Parts, quaternion: Parts) -> Parts:
    """Return the vector turned by the inverse of a rotation."""
    (x, y, z, w), upper = quaternion, _to_rot6d(quaternion)
    lowest = [2 * (x * z - y * w), 2 * (y * z + x * w), 1 - 2 * (x * x + y * y)]
    # Adding 0 turns -0.0 into 0.0.
    return [_dot([upper[i], upper[3 + i], lowest[i]], vector) + 0 for i in range(3)]


def _from_rotvec(vector: Parts, xp: Any) -> Parts:
    angle = xp.sqrt(_dot(vector, vector))
    scale = xp.sinc(angle / (2 * math.pi)) / 2
    return [*(part * scale for part in vector), xp.cos(angle / 2)]


def _to_rotvec(quaternion: Parts, xp: Any) -> Parts:
    sine = xp.sqrt(_dot(quaternion[:3], quaternion[:3]))
    scale = xp.where(sine == 0, 2.0, 2 * xp.arctan2(sine, quaternion[3]) / sine)
    return [part * scale for part in quaternion[:3]]


def _from_rot6d(rows: Parts, xp: Any) -> Parts:
    """Read the first two rows of a matrix, and make them orthonormal by Gram and Schmidt's method."""
    xx, xy, xz = first = _unit(rows[:3], xp)
    overlap = _dot(first, rows[3:])
    yx, yy, yz = _unit([rows[3 + i] - first[i] * overlap for i in range(3)], xp)
    zx, zy, zz = xy * yz - xz * yy, xz * yx - xx * yz, xx * yy - xy * yx
    # Each line is the quaternion times one of its components. The largest of those loses least.
    lines = [
        [1 + xx - yy - zz, xy + yx, xz + zx, zy - yz],
        [xy + yx, 1 - xx + yy - zz, yz + zy, xz - zx],
        [xz + zx, yz + zy, 1 - xx - yy + zz, yx - xy],
        [zy - yz, xz - zx, yx - xy, 1 + xx + yy + zz],
    ]
    best, largest = _stacked(lines[0], xp), lines[0][0]
    for i in range(1, 4):
        best = xp.where(lines[i][i] > largest, _stacked(lines[i], xp), best)
        largest = xp.maximum(largest, lines[i][i])
    return _unit(list(best), xp)


def _to_rot6d(quaternion: Parts, xp: Any = None) -> Parts:
    x, y, z, w = quaternion
    first = [1 - 2 * (y * y + z * z), 2 * (x * y - z * w), 2 * (x * z + y * w)]
    return [*first, 2 * (x * y + z * w), 1 - 2 * (x * x + z * z), 2 * (y * z - x * w)]


def _from_euler(angles: Parts, xp: Any) -> Parts:
    """Read roll, pitch and yaw in radians, about the fixed axes x, y and z in turn."""
    (a, b, c), (i, j, k) = ([wave(angle / 2) for angle in angles] for wave in (xp.cos, xp.sin))
    return [i * b * c - a * j * k, a * j * c + i * b * k, a * b * k - i * j * c, a * b * c + i * j * k]


def _to_euler(quaternion: Parts, xp: Any) -> Parts:
    """Use Bernardes and Viollet's method, which stays accurate near gimbal lock."""
    x, y, z, w = quaternion
    a, b, c, d = w - y, x + z, y + w, z - x
    tilt = 2 * xp.arctan2(xp.sqrt(c * c + d * d), xp.sqrt(a * a + b * b))
    half_sum, half_difference = xp.arctan2(b, a), xp.arctan2(d, c)
    down, up = tilt <= _LOCKED, tilt >= math.pi - _LOCKED
    roll = xp.where(down, 2 * half_sum, xp.where(up, -2 * half_difference, half_sum - half_difference))
    angles = roll, tilt - math.pi / 2, xp.where(down | up, 0.0, half_sum + half_difference)
    return [xp.where(abs(angle) > math.pi, angle - 2 * math.pi * xp.sign(angle), angle) for angle in angles]


POSE_FORMATS = {
    "xyz-rotvec": PoseFormat(6, _from_rotvec, _to_rotvec),
    "xyz-rot6d": PoseFormat(9, _from_rot6d, _to_rot6d),
    "xyz-euler": PoseFormat(6, _from_euler, _to_euler),
    "xyz-xyzw": PoseFormat(7, _unit, lambda q, xp: q),
    "xyz-wxyz": PoseFormat(7, lambda q, xp: _unit([*q[1:], q[0]], xp), lambda q, xp: [q[3], *q[:3]]),
}
