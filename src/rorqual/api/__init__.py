"""The public `Engine`: text and messages in, text and tool calls out. It joins `engine` and `chat`."""
