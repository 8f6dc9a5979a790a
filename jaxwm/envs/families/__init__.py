"""Families of tasks for meta-RL: environments whose reward or body follows a task vector.

A family is a Gymnasium environment with two more methods:

    set_task(vector)                         holds from the next reset on
    draw_tasks(rng, training, held_out)      that many vectors, [training + held_out, D]
"""

from typing import NamedTuple


class Family(NamedTuple):
    """A built-in family of tasks: where it is built, and the steps in its episodes."""

    factory: str
    horizon: int
    view: tuple[float, float] | None = None  # What its frames span, if it observes a position.


PLANE = (-1.25, 1.25)
BOARD = (-0.5, 4.5)
FAMILIES = {
    "point-robot": Family(f"{__name__}.planar:PointRobot", 10, PLANE),
    "point-robot-sparse": Family(f"{__name__}.planar:SparsePointRobot", 20, PLANE),
    "grid": Family(f"{__name__}.planar:Grid", 25, BOARD),
    "cheetah-vel": Family(f"{__name__}.locomotion:CheetahVelocity", 200),
    "cheetah-dir": Family(f"{__name__}.locomotion:CheetahDirection", 200),
    "ant-dir": Family(f"{__name__}.locomotion:AntDirection", 200),
    "humanoid-dir": Family(f"{__name__}.locomotion:HumanoidDirection", 200),
    "hopper-param": Family(f"{__name__}.locomotion:HopperParameters", 200),
    "walker-param": Family(f"{__name__}.locomotion:WalkerParameters", 200),
}
