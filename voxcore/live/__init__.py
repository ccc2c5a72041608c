"""The causal pipeline that both trains a model and uses it, one volume at a time."""
