"""What kind of point a solver stopped at, by the same checks whichever solver it was."""
