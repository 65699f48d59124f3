"""Input processing: request fields, tokenizers, chat templates, multimodal inputs and structured output."""
