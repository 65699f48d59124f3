"""The API layer: HTTP routes, prompt processing and output processing. Start at app.py."""
