"""The capacity planner behind `baton plan`. It simulates pool layouts on a profile of a measured worker."""
