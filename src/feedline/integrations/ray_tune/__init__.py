"""An experiment as a trainable for the user's own Ray Tune `Tuner`."""
