"""From a conversation in any protocol to a prompt that holds all of it. Start at builder.py."""
