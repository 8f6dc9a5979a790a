"""A camera that strays from its place, and keeps looking at the same point."""

import numpy as np
from scipy.spatial.transform import Rotation

_UP = np.array([0.0, 0.0, 1.0])


class Camera:
    """A straying camera. Its pose is a radius, azimuth and polar angle, and a roll."""

    def __init__(
        self, home: np.ndarray, is_overhead: bool, scale: float, rng: np.random.Generator
    ) -> None:
        """Draws a pose near `home`, [3], the undisturbed position from the pose's origin."""
        self._scale = scale
        self._rng = rng
        self._is_overhead = is_overhead
        radius, azimuth, polar = _spherical(home)
        self._centre = np.array([radius, azimuth, polar, 0])
        reach = scale * np.pi / 2
        self.low = self._centre - [0.5 * scale * radius, reach, reach, reach]
        self.high = self._centre + np.array([1.5 * scale * radius, reach, reach, reach])
        if not is_overhead:  # It stays above the floor, and on its side of the scene.
            for axis, (low, high) in {1: (-np.pi, 0), 2: (0, np.pi / 2)}.items():
                self.low[axis] = max(self.low[axis], min(low, self._centre[axis]))
                self.high[axis] = min(self.high[axis], max(high, self._centre[axis]))
        self.pose = rng.uniform(self.low, self.high)
        direction = rng.normal(size=3)
        self._velocity = direction / np.linalg.norm(direction) * rng.uniform(0, 0.4 * scale)
        self._roll_rate = rng.uniform(-1, 1) * scale * np.pi / 50

    def advance(self) -> None:
        """One step of a random walk in its velocities."""
        unit = self._scale * self._centre[0] / 4
        velocity = self._velocity + self._rng.normal(0, 0.1 * unit, 3)
        velocity *= min(1, 0.4 * unit / np.linalg.norm(velocity))
        roll_rate = self._roll_rate + self._rng.normal(0, self._scale * np.pi / 300)
        roll_rate = np.clip(roll_rate, -self._scale * np.pi / 50, self._scale * np.pi / 50)

        before = self.pose
        radius, azimuth, polar = _spherical(_cartesian(before) + velocity)
        turn = (azimuth - self._centre[1] + np.pi) % (2 * np.pi) - np.pi
        if self._is_overhead and abs(turn) > np.pi / 2:  # It has passed over the pole.
            turn -= np.copysign(np.pi, turn)
            polar = -polar
        wanted = [radius, self._centre[1] + turn, polar, before[3] + roll_rate]
        self.pose = np.clip(wanted, self.low, self.high)
        self._velocity = _cartesian(self.pose) - _cartesian(before)
        self._roll_rate = self.pose[3] - before[3]

    def place(
        self, origin: np.ndarray, target: np.ndarray, axes: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Its position, [3], and its axes as columns, [3, 3], given the undisturbed `axes`."""
        position = origin + _cartesian(self.pose)
        back = (position - target) / np.linalg.norm(position - target)
        if self._is_overhead:
            aimed = Rotation.align_vectors(back, axes[:, 2])[0].as_matrix() @ axes
        else:
            right = np.cross(_UP, back)
            right /= np.linalg.norm(right)
            aimed = np.column_stack([right, np.cross(back, right), back])
        return position, aimed @ Rotation.from_rotvec(self.pose[3] * _UP).as_matrix()


def _spherical(point: np.ndarray) -> tuple[float, float, float]:
    x, y, z = point
    return float(np.linalg.norm(point)), np.arctan2(y, x), np.arctan2(np.hypot(x, y), z)


def _cartesian(pose: np.ndarray) -> np.ndarray:
    radius, azimuth, polar, _ = pose
    flat = radius * np.sin(polar)
    return np.array([flat * np.cos(azimuth), flat * np.sin(azimuth), radius * np.cos(polar)])
