"""`beam-tok diff`: how two finished outputs differ, in their settings and in their documents."""
