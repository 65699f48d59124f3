"""The arithmetic of a step, in three back ends behind one interface."""
