"""The code: a secret pattern in the weights, fresh for each copy. Accusations rest on it."""
