"""Input formats. `base` defines the interface, and `registry` lists them."""
