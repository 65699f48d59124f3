"""What `baton plan` writes: a report, a plot and an edited manifest."""
