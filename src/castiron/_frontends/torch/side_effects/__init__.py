"""What a call changes in Python objects, which torch.export forgets: it becomes state."""
