"""OpenAI's Responses dialect, without its state: /v1/responses."""
