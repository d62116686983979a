"""Requests in, tokens out: the scheduler, the step runner and their thread. It knows only token ids."""
