"""K-Means, Fuzzy C-Means and PSO-initialized K-Means, with independent trials as a tensor axis.

Data is (rows, features) and centres are (trials, clusters, features) throughout.
"""

from swarmfit.cluster.assignment import assign_labels
from swarmfit.cluster.fuzzy import FuzzyCMeans
from swarmfit.cluster.kmeans import KMeans
from swarmfit.cluster.pso import PSOKMeans

__all__ = ["FuzzyCMeans", "KMeans", "PSOKMeans", "assign_labels"]
