"""The paradigms, their display, and the triggers and buttons that drive them."""
