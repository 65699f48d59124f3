"""Text in, text out: HTTP dialects, chat templates, detokenising and stop strings."""
