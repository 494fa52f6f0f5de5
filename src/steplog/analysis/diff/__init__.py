"""What differs between two runs, for `steplog diff` and the viewer's Config tab."""
