"""Reading a file of any export format, which is recognised by its content."""

import logging
import os
import warnings
from pathlib import Path

import numpy as np

from realtime.sources.formats import dicom, nifti, parrec
from realtime.sources.settings import ExportSettings
from realtime.sources.slabs import Incomplete, Refused, Slab, Unwanted

MAX_FILE_BYTES = 1 << 32
SHORTEST_FILE = 400  # bytes
_HEAD_BYTES = 1024
_READERS = (dicom, parrec, nifti)

# These quote header values, the patient's among them, when they find one odd.
warnings.filterwarnings("ignore", module=r"pydicom|nibabel\.parrec")
logging.getLogger("pydicom").propagate = False


def read_file(path: Path, settings: ExportSettings) -> list[Slab]:
    """The images in a file. Raises only `Incomplete`, `Unwanted` or `Refused`."""
    try:
        # It is closed at once, as Windows would not let the scanner rename it meanwhile.
        with path.open("rb", buffering=0) as file:
            content = head = file.read(_HEAD_BYTES)
            reader = next((each for each in _READERS if each.recognises(head, path)), None)
            if reader is not None:
                if os.fstat(file.fileno()).st_size > MAX_FILE_BYTES:
                    raise Refused("A file is over 4 GiB. Export one file for each volume.")
                file.seek(0)
                content = file.readall()
        if reader is not None:
            with np.errstate(all="ignore"):
                return reader.read(content, path, settings)
    except (Unwanted, Refused):
        raise
    except Exception:  # a parser that meets half a file can fail in any way
        raise Incomplete from None
    # Too short to tell, or space that was set aside and is yet to be filled.
    if len(head) < SHORTEST_FILE or not any(head):
        raise Incomplete
    raise Unwanted
