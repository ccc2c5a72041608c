"""Family-wise inference on maps, and the tables and figures that report it."""

from offline_analysis.inference.clusters import Lattice
from offline_analysis.inference.display import cluster_table, draw_map, map_figure, to_image
from offline_analysis.inference.permutation import (
    MapTest,
    group_permutation_test,
    max_statistic_p,
    one_sample_t,
    permutation_test,
    sign_flip_test,
    two_sample_test,
)

__all__ = [
    "Lattice",
    "MapTest",
    "cluster_table",
    "draw_map",
    "group_permutation_test",
    "map_figure",
    "max_statistic_p",
    "one_sample_t",
    "permutation_test",
    "sign_flip_test",
    "to_image",
    "two_sample_test",
]
