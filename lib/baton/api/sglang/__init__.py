"""SGLang's dialect."""
