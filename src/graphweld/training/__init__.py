"""Training: the loss, its gradients and the update of the weights, as one graph and one native call."""
