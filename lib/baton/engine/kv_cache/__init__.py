"""The paged KV cache: block tables, the page pool, the prefix cache, sizing and cache tiers."""
