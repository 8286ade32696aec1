"""ASGI and WSGI. This package is imported with `meshtrace`, so its top level loads nothing heavy."""
