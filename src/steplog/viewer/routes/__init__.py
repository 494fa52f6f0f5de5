"""The routes below `api/`, one file for each subject. Its docstring specifies them."""
