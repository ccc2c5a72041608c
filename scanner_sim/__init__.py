"""Simulated participants, their BOLD signal, and a scanner that plays it."""
