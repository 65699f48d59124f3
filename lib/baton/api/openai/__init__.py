"""OpenAI's completion, chat completion and model routes, and vLLM's tokenizer routes."""
