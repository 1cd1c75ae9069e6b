"""What the right answer is: a Graph run in torch, and the error of a result."""
