"""From a difference of weights to scores with an error bound."""
