"""Planning a run, and each part of its work as a plain function. `passes.py` lists the whole run in order."""
