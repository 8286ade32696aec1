"""`meshtrace plan`: a model's memory and speed on paper."""
