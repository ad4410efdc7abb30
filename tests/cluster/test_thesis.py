"""Tables 3 and 4 of Pickens (2021): unscaled data, random initialization, 50 trials.

The columns are accuracy in percent, inter-cluster distance, intra-cluster distance and
quantization error. With two clusters the thesis counts the distance between them twice.
"""

import numpy as np
import pytest
import torch

from swarmfit.cluster import FuzzyCMeans, KMeans
from swarmfit.metrics.clustering import clustering_scores

# Table 4 as printed for Iris, Seeds and Sonar. The thesis omitted rows of the other two datasets,
# so their values are from an independent implementation on the complete files.
EXPECTED_FUZZY = {
    "iris": [88.6667, 9.994, 96.9562, 0.646],
    "breast_cancer": [95.279, 27.9881, 3077.3074, 5.2775],
    "seeds": [89.5238, 16.1425, 312.5735, 1.4936],
    "mammographic_mass": [66.9095, 48.7627, 7070.9278, 7.3864],
    "sonar": [55.2885, 1.8598, 237.3494, 1.139],
}
# Table 3 from that implementation: the mean of 50 trials, and the standard deviation of 1000.
EXPECTED_KMEANS = {
    "iris": [(84.9867, 12.5323), (9.9767, 0.5568), (100.3817, 10.3013), (0.652, 0.0227)],
    "breast_cancer": [(95.8455, 0.1418), (27.4794, 0.029), (3059.8084, 1.3321), (5.2398, 0.0064)],
    "seeds": [(89.3143, 1.5301), (15.934, 0.1479), (313.4445, 3.8151), (1.4967, 0.0155)],
    "mammographic_mass": [
        (66.9095, 0.4144),
        (47.6269, 1.7567),
        (7033.5892, 142.9066),
        (7.3533, 0.0422),
    ],
    "sonar": [(54.6827, 0.865), (2.5099, 0.0393), (235.04, 0.85), (1.1258, 0.007)],
}


def compute_table_columns(module, x, y):
    scores = clustering_scores(torch.tensor(x), module.fit(x).centers, torch.tensor(y))
    inter = scores["inter_cluster_distance"] * (2 if module.n_clusters == 2 else 1)
    intra, quantization = scores["intra_cluster_distance"], scores["quantization_error"]
    return torch.stack([100 * scores["accuracy"], inter, intra, quantization], 1).numpy()


def test_fuzzy_c_means_reproduces_table_4(builtin_dataset, read_imputed):
    x, y = read_imputed(builtin_dataset)
    module = FuzzyCMeans(len(set(y)), n_trials=50, init="random", m=1.7, tol=0)
    for trial_scores in compute_table_columns(module, x, y):
        assert trial_scores == pytest.approx(EXPECTED_FUZZY[builtin_dataset], abs=6e-5)


def test_k_means_reproduces_table_3(builtin_dataset, read_imputed):
    x, y = read_imputed(builtin_dataset)
    actual = compute_table_columns(KMeans(len(set(y)), n_trials=50, init="random", tol=0), x, y)
    mean, deviation = np.array(EXPECTED_KMEANS[builtin_dataset]).T
    assert (abs(actual.mean(0) - mean) < 3 * deviation * np.sqrt(2 / 50)).all()
