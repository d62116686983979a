"""From users' files to packed rows: files, records, turns, tokens in a stored corpus, and packing.

The modules that worker processes run import torch only once they meet an image.
"""
