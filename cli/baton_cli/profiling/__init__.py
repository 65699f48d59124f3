"""`baton plan`: its files, processes and words. What it decides is in `baton_sim`."""
