"""PyMC distributions, and the PyTensor Ops behind them."""
