"""The plan: made at launch without Beam, stored under the output, and loaded by the workers."""
