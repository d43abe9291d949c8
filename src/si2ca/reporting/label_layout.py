"""Positions the round labels of a scatter plot so that they do not overlap."""

from collections.abc import Iterator, Sequence
from math import cos, dist, sin, tau

Point = tuple[float, float]

_MAX_RINGS = 40


def compute_label_positions(points: Sequence[Point], size: Point, diameter: float) -> list[Point]:
    """Return the nearest free position for each point's label. Earlier points have priority.

    Args:
        points: The data points, measured from the lower left corner of the plot.
        size: The width and height of the plot, in the same unit.
        diameter: The diameter of a label.

    Returns:
        The center of each label. If the plot is full, it is the point itself.
    """
    labels: list[Point] = []

    def is_free(position: Point) -> bool:
        return (
            all(diameter / 2 <= position[i] <= size[i] - diameter / 2 for i in (0, 1))
            and all(dist(position, label) >= diameter for label in labels)
            and all(dist(position, point) >= 0.7 * diameter for point in points)
        )

    for point in points:
        labels.append(next(filter(is_free, _generate_positions(point, diameter)), point))
    return labels


def _generate_positions(center: Point, diameter: float) -> Iterator[Point]:
    """Yield positions on rings of increasing radius around `center`, from the upper left."""
    for ring in range(2, _MAX_RINGS):
        radius, position_count = 0.4 * diameter * ring, 4 * ring
        for index in range(position_count):
            angle = tau * (3 / 8 - index / position_count)
            yield center[0] + radius * cos(angle), center[1] + radius * sin(angle)
