from cli.conftest import _in_a_folder_of_its_own, cli, on_terminal, spawn, store

__all__ = ["_in_a_folder_of_its_own", "cli", "on_terminal", "spawn", "store"]
