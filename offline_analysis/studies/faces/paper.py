"""The figures that Rissman, Greely and Wagner (2010) report."""

from offline_analysis.studies.faces.settings import EXPERIMENT_1, FIGURE_1, MAPPED, RATINGS

CITATION = "Rissman, Greely and Wagner (2010), PNAS, doi:10.1073/pnas.1001028107."

_AUC = (0.83, 0.75, 0.70, 0.90, 0.79, 0.73, 0.59, 0.51, 0.67, 0.66)
_REGION_MEANS = (0.77, 0.70, 0.64, 0.71, 0.68, 0.57, 0.51)
_TRIALS = (117.9, 61.5, 54.9, 28.6, 31.2, 41.2, 45.8, 51.9)
_MOST_CONFIDENT = {
    "hit-vs-cr": 0.95,
    "r-vs-lc": 0.97,
    "r-vs-hc": 0.90,
    "hc-vs-lc": 0.84,
    "lc-hit-vs-miss": 0.77,
    "lc-fa-vs-cr": 0.74,
}
_TABLE_S3 = {  # in the order of MAPPED
    "Frontal_Mid_L": (0.74, 0.69, 0.61, 0.73, 0.66, 0.58),
    "Frontal_Sup_L": (0.73, 0.68, 0.63, 0.73, 0.63, 0.57),
    "Frontal_Sup_Medial_L": (0.74, 0.68, 0.62, 0.72, 0.65, 0.57),
    "Precuneus_L": (0.71, 0.68, 0.62, 0.73, 0.65, 0.56),
    "Angular_L": (0.72, 0.67, 0.61, 0.70, 0.63, 0.58),
    "Frontal_Sup_R": (0.72, 0.66, 0.61, 0.72, 0.64, 0.56),
    "Parietal_Inf_L": (0.75, 0.69, 0.64, 0.71, 0.67, 0.54),
    "Parietal_Sup_L": (0.71, 0.68, 0.62, 0.71, 0.68, 0.54),
    "Frontal_Mid_R": (0.76, 0.68, 0.61, 0.72, 0.66, 0.53),
    "Cingulum_Mid_L": (0.69, 0.67, 0.59, 0.73, 0.65, 0.55),
    "Parietal_Inf_R": (0.69, 0.68, 0.60, 0.74, 0.65, 0.54),
    "Frontal_Inf_Tri_L": (0.71, 0.66, 0.58, 0.68, 0.65, 0.57),
    "Frontal_Inf_Oper_L": (0.70, 0.66, 0.59, 0.66, 0.63, 0.57),
    "Precuneus_R": (0.71, 0.67, 0.64, 0.71, 0.62, 0.54),
    "Frontal_Inf_Orb_L": (0.70, 0.64, 0.58, 0.68, 0.65, 0.56),
    "Frontal_Inf_Tri_R": (0.72, 0.63, 0.61, 0.66, 0.62, 0.56),
    "Temporal_Mid_L": (0.66, 0.63, 0.58, 0.71, 0.62, 0.58),
    "Parietal_Sup_R": (0.69, 0.66, 0.66, 0.70, 0.64, 0.53),
    "Occipital_Mid_L": (0.66, 0.63, 0.58, 0.73, 0.60, 0.57),
    "SupraMarginal_R": (0.66, 0.64, 0.59, 0.71, 0.63, 0.54),
    "Frontal_Inf_Oper_R": (0.67, 0.59, 0.59, 0.66, 0.64, 0.57),
    "Cingulum_Post_L": (0.66, 0.64, 0.57, 0.63, 0.59, 0.59),
    "Cuneus_R": (0.68, 0.64, 0.59, 0.60, 0.58, 0.57),
    "Fusiform_R": (0.61, 0.57, 0.56, 0.60, 0.57, 0.58),
}


def _table_s1(measure: str, old: tuple, new: tuple) -> dict[tuple, float]:
    return {
        ("behaviour", measure, status, "", rating): value
        for status, values in (("old", old), ("new", new))
        for rating, value in zip(RATINGS, values, strict=True)
        if value is not None
    }


EXPLICIT_VALUES: dict[tuple, float] = {
    ("behaviour", "accuracy"): 0.71,
    ("behaviour", "d_prime"): 1.15,
    ("behaviour", "d_prime", "", "", "first-half"): 1.23,
    ("behaviour", "d_prime", "", "", "second-half"): 1.09,
    **_table_s1(
        "proportion", (0.178, 0.229, 0.295, 0.247, 0.050), (0.011, 0.058, 0.229, 0.519, 0.183)
    ),
    **_table_s1(
        "response_time", (1.804, 2.138, 2.313, 2.219, None), (None, None, 2.324, 2.143, 1.909)
    ),
    **{("behaviour", "trials", name): n for name, n in zip(FIGURE_1, _TRIALS, strict=True)},
    **{(name, "auc"): value for name, value in zip(EXPERIMENT_1, _AUC, strict=True)},
    ("confidence", "accuracy", "hit-vs-cr", "", "100"): 0.76,
    **{("confidence", "accuracy", name, "", "10"): top for name, top in _MOST_CONFIDENT.items()},
    ("performance", "r"): 0.55,
    ("performance", "auc", "", "", "last-five-runs"): 0.77,
    **{("region-means", "auc", name): v for name, v in zip(MAPPED, _REGION_MEANS, strict=True)},
    **{
        ("regions", "auc", name, region): value
        for region, values in _TABLE_S3.items()
        for name, value in zip(MAPPED, values, strict=False)
    },
    ("searchlight", "peak_auc", "lc-hit-vs-fa"): 0.57,
}
IMPLICIT_VALUES: dict[tuple, float] = {
    ("behaviour", "d_prime"): 1.71,
    **_table_s1(
        "proportion", (0.152, 0.334, 0.313, 0.163, 0.039), (0.004, 0.030, 0.181, 0.527, 0.257)
    ),
    **_table_s1(
        "response_time", (1.729, 1.802, 2.035, 1.888, None), (None, None, 1.987, 1.893, 1.744)
    ),
    ("hit-vs-cr", "auc"): 0.81,
    ("between-experiments", "d_prime_difference"): 0.62,
    ("between-experiments", "auc_difference"): 0.04,
    ("explicit", "auc"): 0.71,
    ("implicit", "auc"): 0.56,
    ("implicit", "explicit_minus_implicit"): 0.15,
    ("explicit-to-implicit", "auc"): 0.50,
    ("implicit-to-explicit", "auc"): 0.51,
}
