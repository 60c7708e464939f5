"""How a policy moves, given a batch of Q values."""
