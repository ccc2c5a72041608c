"""Decoding any BIDS data set: whole brain, regions or searchlight, with permutation tests."""

from offline_analysis.decoding.analysis import decode
from offline_analysis.decoding.result import Result
from offline_analysis.decoding.settings import Settings

__all__ = ["Result", "Settings", "decode"]
