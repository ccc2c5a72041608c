"""The published studies. Each package here lists its own in `STUDIES`; `frame` says how."""
