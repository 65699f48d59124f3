"""SGLang's native API: /generate, aborts and sessions."""
