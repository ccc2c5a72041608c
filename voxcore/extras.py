"""The optional libraries, and how to get them."""

from importlib.metadata import requires

EXTRA_OF_MODULE = {
    "psychopy": "console",
    "psychtoolbox": "console",
    "ants": "analysis",
    "statsmodels": "analysis",
    "dask": "cluster",
    "distributed": "cluster",
    "pylsl": "lsl",
}


def how_to_install(extra: str) -> str:
    """Advice that names the libraries themselves, so it holds wherever voxloop came from."""
    declared = (line.partition(";") for line in requires("voxloop") or ())
    libraries = [f'"{library.strip()}"' for library, _, when in declared if f'"{extra}"' in when]
    return f"Add the {extra} extra with `pip install {' '.join(libraries)}`."
