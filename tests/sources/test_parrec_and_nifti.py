import json

import nibabel as nib
import numpy as np
import pytest
from nibabel import parrec

from realtime.sources import ExportSettings
from tests.sources.exports import NIBABEL, converted, copy, of_kind, raw, volumes, write_nifti
from voxcore.errors import UserError

SAMPLES = NIBABEL / "tests/data"


def stacked(messages):
    return np.stack([volume.voxels for volume in volumes(messages)], -1)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "name",
    [
        "phantom_EPI_asc_CLEAR_2_1",
        "phantom_varscale",
        "phantom_truncated",
        "phantom_fake_v4",
        "Phantom_EPI_3mm_cor_20APtrans_15RLrot_SENSE_15_1",
        "Phantom_EPI_3mm_sag_15FH_SENSE_12_1",
    ],
)
def test_whole_run_in_one_pair(tmp_path, name):
    copy(SAMPLES.glob(f"{name}.*"), tmp_path)
    if not (rec := tmp_path / f"{name}.REC").exists():
        with rec.with_suffix(".PAR").open(encoding="latin-1") as file:
            rows = parrec.parse_PAR_header(file)[1]
        size = rows["recon resolution"].prod(axis=1).sum()
        np.random.default_rng(0).integers(1, 4000, size, np.uint16).tofile(rec)
    image = parrec.load(rec.with_suffix(".PAR"), permit_truncated=True, strict_sort=True)
    messages = converted(tmp_path)
    np.testing.assert_allclose(stacked(messages).squeeze(), image.get_fdata(), rtol=1e-6)
    np.testing.assert_allclose(messages[0].series.affine, image.affine)
    assert messages[0].series.tr == image.header.general_info["repetition_time"][0] / 1000


def test_dump_of_another_site_gives_seconds_and_magnitudes(tmp_path):
    copy([SAMPLES / "umass_anonymized.PAR"], tmp_path)
    stored = np.random.default_rng(0).integers(1, 4000, 80 * 80 * 74, np.uint16)
    stored.tofile(tmp_path / "umass_anonymized.REC")
    (volume,) = volumes(converted(tmp_path))
    image = parrec.load(tmp_path / "umass_anonymized.PAR", strict_sort=True)
    np.testing.assert_allclose(volume.voxels, image.get_fdata()[..., 0], rtol=1e-6)
    assert volume.series.tr == pytest.approx(2, abs=1e-5)


def test_par_and_dicom_of_one_scan_agree_on_left_and_right(data, tmp_path):
    copy(SAMPLES.glob("phantom_EPI_asc_CLEAR_2_1.*"), tmp_path)
    par, dicom = (
        nib.as_closest_canonical(nib.Nifti1Image(stacked(run), np.array(run[0].series.affine)))
        for run in (converted(tmp_path), converted(raw(data, "r5_phantom")))
    )
    assert np.corrcoef(par.get_fdata().ravel(), dicom.get_fdata().ravel())[0, 1] > 0.99999
    np.testing.assert_allclose(par.affine, dicom.affine, atol=0.02)


def test_slice_times_from_the_site_file(data, tmp_path):
    site = tmp_path / "site.toml"
    site.write_text(
        '[scanner]\ndummy_volumes = 2\n[Export]\nSlice-order = "Interleaved"', encoding="utf-8-sig"
    )
    settings = ExportSettings.load(site).model_dump()
    times = converted(raw(data, "r5_phantom"), **settings)[0].series.slice_times
    np.testing.assert_allclose(times, np.array([0, 5, 1, 6, 2, 7, 3, 8, 4]) * 2 / 9)


@pytest.mark.parametrize(
    ("text", "remark"),
    [
        ("[export]\nslice_time = [0]", "Did you mean 'slice_times'"),
        ("[export]\ntr = 2000", "tr is 2000"),
        ("[export\n", "not a TOML file"),
        ("[scanner]\nslice_order = 'ascending'", "belongs under"),
        ("export = 3", "on a line above"),
    ],
)
def test_bad_site_file(tmp_path, text, remark):
    (tmp_path / "site.toml").write_text(text, encoding="utf-8")
    with pytest.raises(UserError, match=remark):
        ExportSettings.load(tmp_path / "site.toml")


@pytest.mark.parametrize("first", [0, 1, 301])
@pytest.mark.parametrize(
    "pattern", ["vol{}.nii", "run-2_{:04}.nii.gz", "fanon-0007-{0:05}-{0:06}-01.nii"]
)
def test_nifti_volumes_are_numbered_by_name(tmp_path, pattern, first):
    written = [write_nifti(tmp_path / pattern.format(first + index), index) for index in range(12)]
    messages = converted(tmp_path)
    np.testing.assert_array_equal(stacked(messages), np.stack(written, -1))
    assert [(end.volumes, end.aborted) for end in of_kind(messages, "run_end")] == [(12, False)]


def test_nifti_run_with_a_sidecar(tmp_path):
    voxels = write_nifti(tmp_path / "bold.nii.gz", 0, tr=1, shape=(8, 9, 3, 4))
    sidecar = {"RepetitionTime": 1.5, "SliceTiming": [0, 1, 0.5], "PatientName": "Doe"}
    (tmp_path / "bold.json").write_text(json.dumps(sidecar), encoding="utf-8")
    messages = converted(tmp_path)
    np.testing.assert_array_equal(stacked(messages), voxels)
    series = messages[0].series
    assert (series.tr, series.slice_times, series.sidecar) == (1.5, (0, 1, 0.5), {})


def test_nifti_tr_is_never_a_default(tmp_path, caplog):
    write_nifti(tmp_path / "vol0.nii", 0, tr=1)
    assert not converted(tmp_path)
    assert "--tr" in caplog.text
    assert converted(tmp_path, tr=0.8)[0].series.tr == 0.8


@pytest.mark.parametrize("qform", [None, np.eye(4)])
def test_nifti_orientation_is_never_guessed(tmp_path, caplog, qform):
    image = nib.Nifti1Image(np.ones((4, 4, 4), np.int16), None)
    if qform is not None:
        image.header.set_qform(qform, 1)
        image.header.set_sform(np.diag([-1, 1, 1, 1]), 1)
    nib.save(image, tmp_path / "vol0.nii")
    assert not converted(tmp_path, tr=2)
    assert "never guessed" in caplog.text
