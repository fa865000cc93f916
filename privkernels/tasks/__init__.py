"""What is learnt from what: a model with its examples, its loss, its scores and predictions."""
