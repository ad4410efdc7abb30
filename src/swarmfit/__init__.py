"""Particle swarm training and batched clustering for PyTorch.

Each name is imported on first use, so that reports and command-line errors do not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from swarmfit.errors import InputError, SwarmfitWarning

_MODULE_BY_NAME = {
    "PSO": "swarmfit.optim.optimizer",
    "minimize": "swarmfit.swarm.minimize",
    "Search": "swarmfit.swarm.ask_tell",
    "KMeans": "swarmfit.cluster",
    "FuzzyCMeans": "swarmfit.cluster",
    "PSOKMeans": "swarmfit.cluster",
    "train": "swarmfit.api",
    "load": "swarmfit.storage.predictor",
}

__all__ = [
    "PSO",
    "FuzzyCMeans",
    "InputError",
    "KMeans",
    "PSOKMeans",
    "Search",
    "SwarmfitWarning",
    "load",
    "minimize",
    "train",
]

if TYPE_CHECKING:
    from swarmfit.api import train
    from swarmfit.cluster import FuzzyCMeans, KMeans, PSOKMeans
    from swarmfit.optim.optimizer import PSO
    from swarmfit.storage.predictor import load
    from swarmfit.swarm.ask_tell import Search
    from swarmfit.swarm.minimize import minimize

    __version__: str
else:

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return import_module("importlib.metadata").version(__name__)
        if name in _MODULE_BY_NAME:
            return getattr(import_module(_MODULE_BY_NAME[name]), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*globals(), *_MODULE_BY_NAME, "__version__"]
