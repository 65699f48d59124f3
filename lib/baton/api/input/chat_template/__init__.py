"""Renders a conversation with the model's chat template, and checks that nothing is lost. Start at builder.py."""
