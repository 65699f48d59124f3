"""A pool's worker behind SGLang's router, which names the rooms itself and posts each request to both workers."""
