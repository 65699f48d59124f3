"""A worker's engine process: the model, the step loop and the KV connector."""
