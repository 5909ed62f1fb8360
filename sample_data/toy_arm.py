"""A simulated arm on a table, seen from above. It made the recording in `arm/`, and the tutorial drives it.

The arm has three joints, in radians, and a gripper that goes from 0 (closed) to 1 (open). An action is the
position that each of them should go to. The task is to bring the red block to the green mat.
"""

import numpy as np
from PIL import Image, ImageDraw

JOINTS = ("shoulder", "elbow", "wrist", "gripper")
FPS = 15
HEIGHT, WIDTH = 96, 128

# Places and lengths are in pixels, and a place is the complex number x + iy.
BASE, MAT = 30 + 82j, 98 + 74j
LINKS = np.array([44.0, 38.0, 18.0])
HOME = np.array([-2.0, 1.75, 0.75, 1.0])
# The picture is drawn larger and then shrunk, which smooths its edges.
ZOOM = 4


def places_of(qpos: np.ndarray) -> np.ndarray:
    """Return where the shoulder, the elbow, the wrist and the middle of the gripper are."""
    return BASE + np.cumsum([0, *(LINKS * np.exp(1j * np.cumsum(qpos[:3])))])


def joints_for(place: complex) -> np.ndarray:
    """Return the three angles that put the gripper at a place, pointing away from the base."""
    heading = np.angle(place - BASE)
    upper, lower, reach = LINKS[0], LINKS[1], abs(place - BASE) - LINKS[2]
    elbow = np.arccos((reach**2 - upper**2 - lower**2) / (2 * upper * lower))
    shoulder = heading - np.angle(upper + lower * np.exp(1j * elbow))
    return np.array([shoulder, elbow, heading - shoulder - elbow])


class ToyArm:
    def __init__(self, seed: int) -> None:
        self.random = np.random.default_rng(seed)
        self.qpos = HOME + np.append(self.random.normal(0, 0.06, 3), 0)
        self.block = BASE + self.random.uniform(74, 90) * np.exp(1j * self.random.uniform(-0.95, -0.42))

    def observe(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the measured positions, of shape (4,), and the camera's RGB frame, of shape (96, 128, 3)."""
        return (self.qpos + self.random.normal(0, 0.0005, 4)).astype(np.float32), self._frame()

    def send(self, action: np.ndarray) -> None:
        """Move for one step. Like real motors, these go only part of the way to their targets."""
        self.qpos = self.qpos + 0.6 * (action - self.qpos)
        hand = places_of(self.qpos)[3]
        if self.qpos[3] < 0.5 and abs(hand - self.block) < 9 + 8 * (self.qpos[3] < 0.35):
            self.block = hand

    @property
    def succeeded(self) -> bool:
        return bool(abs(self.block - MAT) < 10)

    def _frame(self) -> np.ndarray:
        image = Image.new("RGB", (WIDTH * ZOOM, HEIGHT * ZOOM), (226, 214, 192))
        pen = ImageDraw.Draw(image)

        def points(*places: complex) -> list[tuple[float, float]]:
            return [(place.real * ZOOM, place.imag * ZOOM) for place in places]

        def disc(middle: complex, radius: float, colour: str) -> None:
            pen.ellipse(points(middle - radius * (1 + 1j), middle + radius * (1 + 1j)), colour)

        def bar(start: complex, end: complex, width: float, colour: str) -> None:
            pen.line(points(start, end), colour, round(width * ZOOM))
            disc(start, width / 2, colour)
            disc(end, width / 2, colour)

        pen.rounded_rectangle(points(MAT - 13 - 13j, MAT + 13 + 13j), 3 * ZOOM, "#8fc49a")
        facing = np.exp(1j * np.angle(self.block - BASE))
        pen.polygon(points(*(self.block + facing * (4.5 + 4.5j) * 1j ** np.arange(4))), "#d8352a")
        shoulder, elbow, wrist, hand = places_of(self.qpos)
        forward = (hand - wrist) / LINKS[2]
        palm, aside = hand - 9 * forward, 1j * forward * (4.5 + 6 * np.clip(self.qpos[3], 0, 1))
        disc(shoulder, 10, "#4a505c")
        bar(wrist, palm, 5, "#343943")
        bar(palm - aside, palm + aside, 3, "#343943")
        for finger in (palm - aside, palm + aside):
            bar(finger, finger + 12 * forward, 2.5, "#343943")
        bar(elbow, wrist, 7, "#4b8fd9")
        bar(shoulder, elbow, 9, "#2f6cb3")
        for joint in (shoulder, elbow, wrist):
            disc(joint, 2.2, "#e8edf4")
        return np.asarray(image.reduce(ZOOM))
