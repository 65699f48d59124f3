"""Reasoning and tool-call parsers. formats.py lists the formats, and chat_parser.py applies one to a model's text."""
