"""Measures real workers for `baton plan`. The planner itself is `baton_sim.planner`."""
