"""Document steps: their base class, the code that runs one on a block, users' own steps, and the built-in ones."""
