"""All series of a run at once: which are unusual, and the pictures of their families."""
