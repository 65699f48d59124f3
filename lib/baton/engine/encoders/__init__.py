"""Models that read a text whole and keep no KV. They have no pages, rooms or tiers, and so a loop of their own."""
