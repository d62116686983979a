"""Bits per byte of a model on users' data, and what each approximation adds to them."""
