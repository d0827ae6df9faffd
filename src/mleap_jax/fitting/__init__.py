"""From checked input, through a solver and the verdict, to a result."""
