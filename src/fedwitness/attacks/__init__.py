"""What hostile clients and leakers do, so that the defences can be measured."""
