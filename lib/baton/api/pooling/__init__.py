"""Embeddings and reranking: texts in, numbers out."""
