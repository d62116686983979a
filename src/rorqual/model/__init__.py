"""The architecture, written once. Start at `transformer.py`. Parameters have the checkpoint's names."""
