"""Writing one attempt, on a thread of its own."""
