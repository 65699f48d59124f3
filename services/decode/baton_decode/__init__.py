"""The decode worker: reserves pages, joins rooms and generates."""
