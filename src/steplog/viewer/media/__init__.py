"""What the Media tab asks for: values at a step, distributions, tables, and files."""
