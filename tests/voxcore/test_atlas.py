import numpy as np
import pytest
from scipy import ndimage

from voxcore import atlas
from voxcore.errors import UserError


@pytest.mark.parametrize(
    ("point", "name"),
    [
        ((-38, -6, 52), "Precentral_L"),
        ((10, -85, 4), "Calcarine_R"),
        ((-36, 18, 2), "Insula_L"),
        ((90, 90, 90), ""),
    ],
)
def test_landmarks_have_their_names(point, name):
    assert atlas.name_at(point) == name


def test_grid_holds_the_whole_brain():
    shape, affine = atlas.mni_grid(4)
    brain = atlas.brain_mask(shape, affine)
    assert 1.7e6 < brain.sum() * 4**3 < 2.1e6
    assert brain[1:-1, 1:-1, 1:-1].sum() == brain.sum()
    assert not (atlas.grey_mask(shape, affine, 0.5) & ~brain).any()


def test_names_stems_and_groups():
    assert atlas.region_labels("insula_l") == [29]
    assert atlas.region_labels("Frontal_Mid") == [7, 8]
    assert atlas.region_labels(["cerebellum"]) == list(range(91, 117))
    assert len(atlas.region_labels("motor")) == 10
    with pytest.raises(UserError, match="Did you mean 'visual'"):
        atlas.region_labels("visaul")


def test_a_flipped_grid_gives_the_flipped_mask():
    shape, affine = atlas.mni_grid(4)
    flipped = affine @ np.array([[-1, 0, 0, shape[0] - 1], *np.eye(4)[1:]])
    mask = atlas.region_mask("Insula_L", shape, affine)
    assert atlas.coordinates(shape, affine)[mask][:, 0].max() < 0
    assert np.array_equal(atlas.region_mask("Insula_L", shape, flipped), mask[::-1])


def test_dilation_agrees_with_a_distance_transform():
    shape, affine = (60, 80, 70), np.eye(4)
    affine[:3, 3] = (-65, -45, -35)
    distance = ndimage.distance_transform_edt(~atlas.region_mask("Amygdala_L", shape, affine))
    assert np.array_equal(atlas.region_mask("Amygdala_L", shape, affine, 4.5), distance <= 4.5)


def test_dilated_labels_fill_the_dilated_mask_and_keep_their_own():
    grid = atlas.mni_grid(6)
    plain, dilated = atlas.label_image(*grid), atlas.label_image(*grid, dilate_mm=3)
    assert np.array_equal(dilated[plain > 0], plain[plain > 0])
    assert np.array_equal(dilated > 0, atlas.region_mask(atlas.region_names(), *grid, 3))
