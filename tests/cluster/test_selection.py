import numpy as np
import pytest
from sklearn.datasets import make_blobs

from swarmfit.cluster.selection import select_clusters
from swarmfit.errors import InputError


@pytest.mark.parametrize(
    ("sizes", "feature_count", "cluster_std"),
    [
        ([100] * 2, 3, 1),
        ([4] * 3, 4, 0.3),
        ([9000, 2000, 300, 300], 6, 1),
        ([60] * 17, 4, 0.6),
        ([40] * 28, 40, 4),
        ([30] * 6, 3, 0),
    ],
)
def test_selects_true_cluster_count(sizes, feature_count, cluster_std):
    x = make_blobs(sizes, feature_count, cluster_std=cluster_std, random_state=7)[0].astype(
        np.float32
    )
    selection = select_clusters(x, range(2, 31))
    assert selection.best == len(sizes) == selection.k[np.argmax(selection.score)]
    assert np.isfinite(selection.score).all()


def test_elbow_ratio_matches_closed_form_value():
    # The minimum SSE for 1, 2 and 3 clusters is 104, 4 and 2.
    selection = select_clusters([[0.0], [2], [10], [12]])
    assert (selection.index, selection.k) == ("elbow_ratio", [2])
    assert selection.score == pytest.approx([np.log(26) / np.log(2)])


def test_invalid_candidates_are_rejected():
    with pytest.raises(InputError, match=">= 2"):
        select_clusters(np.eye(9), [1, 2])
    with pytest.raises(InputError, match="With 9 rows"):
        select_clusters(np.eye(9), [20])
