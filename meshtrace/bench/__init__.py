"""The load driver behind `meshtrace bench`."""
