"""Standing in for a scanner: volumes, triggers and buttons, on time or with faults."""
