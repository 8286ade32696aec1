"""The immutable records that every part shares. `None` always means "not known", never zero."""
