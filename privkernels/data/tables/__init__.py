"""Tables: their formats, what their cells say, and the vectors that a model gets."""
