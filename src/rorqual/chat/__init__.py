"""Prompts in, text and tool calls out. Everything below this package knows only token ids."""
