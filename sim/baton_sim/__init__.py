"""A seeded, deterministic simulator around the real scheduler, room protocol and router decisions."""
