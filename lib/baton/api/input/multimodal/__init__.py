"""Images and videos. The API checks, hashes and counts them, and the worker that prefills cuts them into tiles.

So only files travel, and a repeated image is never resized. Nothing imports this for a model that has no tower.
"""
