"""What a leaker does to a copy to be rid of its mark. `catalogue` names every attack."""
