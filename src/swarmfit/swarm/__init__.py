"""Particle swarm optimization: the swarm, its update rules, and function minimization."""

from swarmfit.swarm.core import Swarm
from swarmfit.swarm.rule import Rule

__all__ = ["Rule", "Swarm"]
