"""Neighborhood topologies, which define the attractor of a particle's social term.

| Topology      | The attractor                                                        |
|---------------|----------------------------------------------------------------------|
| `global`      | The best of all personal bests                                       |
| `ring`        | The best among itself and the particle on each side                  |
| `von_neumann` | The best among itself and its four neighbors on a toroidal grid      |
| `random`      | The best among itself and three others, resampled every iteration    |
| `elite`       | The mean of the best quarter of personal bests                       |
"""

from functools import cache
from math import isqrt

from swarmfit.backends.interface import Neighborhood


@cache
def get_neighborhood(topology: str, particle_count: int) -> Neighborhood:
    """Return `topology` in the form that the backends take."""
    if topology in ("global", "elite"):
        return Neighborhood(elite_count=max(1, particle_count // 4) if topology == "elite" else 1)
    if topology == "random":
        return Neighborhood(offsets=(0,), informant_count=3)
    grid_width = isqrt(particle_count)  # Grid rows are consecutive, so any swarm size fits.
    offsets = (-1, 0, 1) if topology == "ring" else (-1, 0, 1, -grid_width, grid_width)
    return Neighborhood(offsets=offsets)
