"""Fetches and cleans the openly licensed human data."""
