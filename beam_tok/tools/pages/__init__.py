"""What the report and the preview share: examples, the funnel, their look, and writing a page safely."""
