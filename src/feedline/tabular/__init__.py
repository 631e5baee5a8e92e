"""From a table to a tuned model: encoding, training, the experiment and its export."""
