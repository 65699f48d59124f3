"""Decides how many workers each role needs, from the reports that it polls from routers."""
