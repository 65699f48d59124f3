"""Reasoning and tool-call parsers. formats.py lists the formats, and chat_parser.py and harmony.py read them."""
