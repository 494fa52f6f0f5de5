"""What is said about runs. Each rule has its one home here, for every command and page."""
