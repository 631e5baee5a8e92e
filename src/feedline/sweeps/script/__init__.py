"""What the user's script has set, which a worker does not get by importing the same modules."""
