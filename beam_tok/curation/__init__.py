"""Document steps, one in each module, and the chain that runs them."""
