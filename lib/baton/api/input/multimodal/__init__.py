"""Multimodal inputs. The API validates, hashes and measures them, and the prefill worker turns them into tiles.

So only files cross the network, and a repeated image is not resized again. Text-only models never import Pillow.
"""
