"""`switch(model, fold=True)`: batch norm, the residual and the activation in the epilogue, for eager inference."""
