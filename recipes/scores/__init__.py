"""Scores a finished model on data and wordings that its training never uses."""
