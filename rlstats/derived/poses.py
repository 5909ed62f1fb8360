"""Poses in the frame of another: p = Rs' (pa - ps) and R = Rs' Ra.

Components lie along the first axis, so each step is one sweep over long arrays. Rotations pass through unit
quaternions in the order x, y, z, w.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rlstats.aliases import Floats

# As close to gimbal lock as SciPy lets Euler angles come before it sets the third to 0.
_LOCKED = 1e-7


class PoseFormat(NamedTuple):
    """Converts one way of writing poses.

    Components lie along the first axis, so each step is one sweep over long arrays. Rotations pass through
    unit quaternions in the order x, y, z, w.
    """

    width: int
    """With the three columns of the position."""
    to_quaternion: Callable[[Floats], Floats]
    from_quaternion: Callable[[Floats], Floats]

    def decode(self, columns: Floats) -> Floats:
        """Turn (width, ...) columns into a position and a quaternion, (7, ...). No rotation gives NaN."""
        with np.errstate(all="ignore"):
            return np.concatenate([columns[:3], self.to_quaternion(columns[3:])])

    def relative(self, poses: Floats, frames: Floats) -> Floats:
        """Return decoded poses in the decoded frames, in this format: p = Rs' (pa - ps) and R = Rs' Ra."""
        (x, y, z, w), (a, b, c, d) = frames[3:], poses[3:]
        with np.errstate(all="ignore"):
            apart, rows = poses[:3] - frames[:3], _matrix(frames[3:])
            position = [sum(row[i] * step for row, step in zip(rows, apart, strict=True)) for i in range(3)]
            turn = np.array(
                [
                    w * a - x * d - (y * c - z * b),
                    w * b - y * d - (z * a - x * c),
                    w * c - z * d - (x * b - y * a),
                    w * d + x * a + y * b + z * c,
                ]
            )
            # q and -q are one rotation, and statistics over both would mean nothing.
            turn *= np.where(turn[3] < 0, -1.0, 1.0)
            return np.array([*position, *self.from_quaternion(turn)])


def _length(vectors: Floats) -> Floats:
    length: Floats = np.sqrt(np.square(vectors).sum(axis=0))
    return length


def _unit(vectors: Floats) -> Floats:
    return vectors / _length(vectors)


def _matrix(quaternion: Floats, rows: int = 3) -> list[list[Floats]]:
    x, y, z, w = quaternion
    upper = [
        [1 - 2 * (y * y + z * z), 2 * (x * y - z * w), 2 * (x * z + y * w)],
        [2 * (x * y + z * w), 1 - 2 * (x * x + z * z), 2 * (y * z - x * w)],
    ]
    return (
        upper if rows == 2 else [*upper, [2 * (x * z - y * w), 2 * (y * z + x * w), 1 - 2 * (x * x + y * y)]]
    )


def _from_rotvec(vector: Floats) -> Floats:
    angle = _length(vector)
    return np.array([*(vector * np.sinc(angle / (2 * np.pi)) / 2), np.cos(angle / 2)])


def _to_rotvec(quaternion: Floats) -> Floats:
    sine = _length(quaternion[:3])
    return quaternion[:3] * np.where(sine == 0, 2.0, 2 * np.arctan2(sine, quaternion[3]) / sine)


def _from_rot6d(rows: Floats) -> Floats:
    """Read the first two rows of a matrix, and make them orthonormal by Gram and Schmidt's method."""
    first = _unit(rows[:3])
    second = _unit(rows[3:] - first * (first * rows[3:]).sum(axis=0))
    (xx, xy, xz), (yx, yy, yz), (zx, zy, zz) = first, second, np.cross(first, second, axis=0)
    # Each line is the quaternion times one of its components. The largest of those loses least.
    scaled = np.array(
        [
            [1 + xx - yy - zz, xy + yx, xz + zx, zy - yz],
            [xy + yx, 1 - xx + yy - zz, yz + zy, xz - zx],
            [xz + zx, yz + zy, 1 - xx - yy + zz, yx - xy],
            [zy - yz, xz - zx, yx - xy, 1 + xx + yy + zz],
        ]
    )
    largest = np.argmax([scaled[i, i] for i in range(4)], axis=0)
    return _unit(np.choose(largest, scaled))


def _to_rot6d(quaternion: Floats) -> Floats:
    return np.concatenate(_matrix(quaternion, rows=2))


def _from_euler(angles: Floats) -> Floats:
    """Read roll, pitch and yaw in radians, about the fixed axes x, y and z in turn."""
    (a, b, c), (i, j, k) = np.cos(angles / 2), np.sin(angles / 2)
    return np.array(
        [i * b * c - a * j * k, a * j * c + i * b * k, a * b * k - i * j * c, a * b * c + i * j * k]
    )


def _to_euler(quaternion: Floats) -> Floats:
    """Use Bernardes and Viollet's method, which stays accurate near gimbal lock."""
    x, y, z, w = quaternion
    a, b, c, d = w - y, x + z, y + w, z - x
    tilt = 2 * np.arctan2(np.sqrt(c * c + d * d), np.sqrt(a * a + b * b))
    half_sum, half_difference = np.arctan2(b, a), np.arctan2(d, c)
    down, up = tilt <= _LOCKED, tilt >= np.pi - _LOCKED
    roll = np.select([down, up], [2 * half_sum, -2 * half_difference], half_sum - half_difference)
    yaw = np.where(down | up, 0.0, half_sum + half_difference)
    angles = np.array([roll, tilt - np.pi / 2, yaw])
    return np.where(abs(angles) > np.pi, angles - np.copysign(2 * np.pi, angles), angles)


POSE_FORMATS = {
    "xyz-rotvec": PoseFormat(6, _from_rotvec, _to_rotvec),
    "xyz-rot6d": PoseFormat(9, _from_rot6d, _to_rot6d),
    "xyz-euler": PoseFormat(6, _from_euler, _to_euler),
    "xyz-xyzw": PoseFormat(7, _unit, lambda q: q),
    "xyz-wxyz": PoseFormat(7, lambda q: _unit(q[[1, 2, 3, 0]]), lambda q: q[[3, 0, 1, 2]]),
}
