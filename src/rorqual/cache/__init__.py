"""What sequences remember, and how a step's tokens find it."""
