"""The PyTorch front end: modules, exported programs and TorchScript."""
