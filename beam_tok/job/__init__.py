"""What a launch hands to the graph, and what a worker loads from it."""
