"""Clusters of touching voxels, found on masked vectors and fast enough to repeat by thousands."""

import numba
import numpy as np


class Lattice:
    """Which voxels of a mask share a face.

    Maps are `(voxels,)` or `(times, voxels)`, in the order of `volume[mask]`. A cluster lies in
    one time and has one sign, so that a significant cluster says when as well as where.
    """

    def __init__(self, mask: np.ndarray) -> None:
        mask = np.asarray(mask, dtype=bool)
        index = np.full(np.add(mask.shape, 1), -1, dtype=np.int32)
        index[1:, 1:, 1:][mask] = np.arange(mask.sum())
        self._earlier = np.column_stack(
            [index[:-1, 1:, 1:][mask], index[1:, :-1, 1:][mask], index[1:, 1:, :-1][mask]]
        )

    def clusters(
        self, values: np.ndarray, threshold: float, two_sided: bool = False
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Flat indices of the values above `threshold`, their clusters, and each cluster's mass.

        Clusters are numbered from 0. Mass is the sum of the excess over the threshold.
        """
        if values.shape[-1] != len(self._earlier):
            raise ValueError(
                f"The map has {values.shape[-1]} voxels but the mask has {len(self._earlier)}."
            )
        flat = values.ravel()
        height = np.abs(flat) if two_sided else flat
        above = np.flatnonzero(height > threshold)
        signs = flat[above] > 0 if two_sided else np.ones(len(above), dtype=bool)
        cluster = _connect(above, signs, self._earlier)
        return above, cluster, np.bincount(cluster, height[above] - np.float64(threshold))

    def label(self, values: np.ndarray, threshold: float, two_sided: bool = False) -> np.ndarray:
        """Cluster numbers from 1, and 0 outside clusters, in the shape of `values`."""
        above, cluster, _ = self.clusters(values, threshold, two_sided)
        labels = np.zeros(values.size, dtype=np.int32)
        labels[above] = cluster + 1
        return labels.reshape(values.shape)


@numba.njit(cache=True)
def _root(parent: np.ndarray, node: int) -> int:
    while parent[node] != node:
        parent[node] = parent[parent[node]]
        node = parent[node]
    return node


@numba.njit(cache=True, nogil=True)
def _connect(above: np.ndarray, signs: np.ndarray, earlier: np.ndarray) -> np.ndarray:
    """Union-find over the sorted flat indices `above`."""
    n_voxels = len(earlier)
    parent = np.arange(len(above))
    latest = np.full(n_voxels, -1, dtype=np.int32)  # each voxel's last position in `above`
    for node, flat in enumerate(above):
        voxel = flat % n_voxels
        latest[voxel] = node
        for neighbour in earlier[voxel]:
            other = latest[neighbour] if neighbour >= 0 else -1
            same_time = other >= 0 and above[other] == flat - voxel + neighbour
            if same_time and signs[other] == signs[node]:
                first, second = _root(parent, other), _root(parent, node)
                parent[max(first, second)] = min(first, second)
    cluster = np.empty(len(above), dtype=np.int64)
    count = 0
    for node in range(len(above)):
        if parent[node] == node:
            cluster[node] = count
            count += 1
        else:
            cluster[node] = cluster[_root(parent, node)]
    return cluster
