"""Running a paradigm at the scanner console: devices, display, timing and files."""
