"""OpenAI's Responses API, without stored responses: /v1/responses."""
