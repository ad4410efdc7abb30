"""scikit-learn estimators: input validation and naming around swarmfit's modules and trainers."""

from swarmfit.sklearn.clustering import FuzzyCMeans, KMeans, PSOKMeans
from swarmfit.sklearn.networks import PSOClassifier, PSORegressor

__all__ = ["FuzzyCMeans", "KMeans", "PSOClassifier", "PSOKMeans", "PSORegressor"]

# A pickle then refers to the public path, and does not depend on the layout of this package.
for _name in __all__:
    globals()[_name].__module__ = __name__
