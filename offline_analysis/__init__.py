"""Preprocessing, GLMs, inference, the three studies and their reports."""
