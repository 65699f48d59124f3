"""The routes of pooling models: embeddings and reranking."""
